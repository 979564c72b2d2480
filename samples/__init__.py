"""Small data to try the scripts on."""
