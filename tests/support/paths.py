"""Directories of the repository that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = ROOT / "tests" / "data"
