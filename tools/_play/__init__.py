"""What tools/play.py needs to export a policy."""
