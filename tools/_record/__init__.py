"""The players that tools/record_d4rl.py records."""
