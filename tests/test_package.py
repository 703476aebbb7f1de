"""The package's public names and version."""

import re
import tomllib
from pathlib import Path

import capcli

ROOT = Path(__file__).parents[1]


def test_dir_lists_public_api():
    assert [name for name in dir(capcli) if not name.startswith("_")] == capcli.__all__


def test_version_matches_newest_changelog_section():
    """Score signatures hold the version, so it must change whenever results do."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert re.findall(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[0] == version
