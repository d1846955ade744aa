import importlib
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(CHECKOUT.glob("tools/*/*.py")), ids=lambda file: file.stem)
def test_a_tool_finds_all_that_it_imports_and_says_what_it_is_for(file):
    assert importlib.import_module(f"tools.{file.parent.name}.{file.stem}").__doc__
