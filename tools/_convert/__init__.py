"""The parts of tools/convert.py: reading other layouts, putting their rows in order, and describing them."""
