"""What every tool knows about the training scripts: where they are, how to import one, and fake data for them."""
