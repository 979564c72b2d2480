"""D4RL's sets by name: each file's path on the server, and its SHA-256 where one is known.

The checksums are those that TensorFlow Datasets records. It has none for maze2d or Kitchen, and
OGBench publishes none.
"""

import csv
from pathlib import Path

ROWS = list(csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines()))
D4RL_FILES = {row["name"]: row["path"] for row in ROWS}
SHA256 = {row["name"]: row["sha256"] for row in ROWS if row["sha256"]}
