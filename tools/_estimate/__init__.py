"""The parts of tools/estimate.py."""
