import shutil

import pytest

from tests.release.usage import STORED


@pytest.fixture
def folder(tmp_path):
    """A copy of all that the release stored."""
    return shutil.copytree(
        STORED, tmp_path / "stored", ignore=shutil.ignore_patterns("__pycache__")
    )
