"""Where the tests find their files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
SHARED = ROOT.parent / "shared"
"""Data that is not ours to ship. A test that needs it skips without it."""
