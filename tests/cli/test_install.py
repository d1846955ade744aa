import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import geoalloc

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(toy, tmp_path, source):
    def python(*arguments, **options):
        return subprocess.check_output([sys.executable, *arguments], text=True, **options)

    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
        (package,) = tmp_path.glob("*.whl")
    elif (CHECKOUT / ".git").exists():
        package = f"git+{CHECKOUT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, package)
    env = {**os.environ, "PYTHONPATH": str(site)}
    conf = python("-c", "from geoalloc.settings import CONF; print(CONF)", env=env, cwd=tmp_path)
    assert Path(conf.strip()) == site / "geoalloc" / "conf"

    geoalloc("train", *toy.arguments("allocation=cosine"), env=env, cwd=tmp_path)
    result = toy.run("allocation=cosine").result
    assert result.status == "finished"
    assert (result.git_commit is None) == (source == "wheel")
