"""What tools/speed.py runs, each in a process of its own."""
