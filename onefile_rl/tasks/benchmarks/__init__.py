"""D4RL, Minari and OGBench. Each module's `make` is imported only for one of its own tasks."""
