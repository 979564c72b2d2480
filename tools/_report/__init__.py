"""What tools/report.py is made of: reading results, estimates, tables and plots."""
