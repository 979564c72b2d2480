"""What tools/check.py is made of."""
