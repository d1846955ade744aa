"""Compose configs and run commands as a user would."""

import copy
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from hydra import compose, initialize_config_dir

from geoalloc.cli import command as app
from geoalloc.cli.schema import checked
from geoalloc.config import Config

CHECKOUT = Path(__file__).parents[1]


def make_config(*overrides):
    return copy.deepcopy(_composed(*map(str, overrides)))


@functools.cache
def _composed(*overrides):
    app.register(app.Verb("train", None))
    with initialize_config_dir(str(app.CONF), version_base="1.3"):
        return checked(compose("train", list(overrides)), Config)


def command(verb, *arguments):
    return [sys.executable, "-m", f"geoalloc.{verb}", *map(str, arguments)]


def geoalloc(verb, *arguments, succeeds=True, env=None, cwd=None):
    """Run a verb in a real process. `output` holds both of its streams."""
    process = subprocess.run(
        command(verb, *arguments),
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=600,
    )
    process.output = process.stdout + process.stderr
    assert (process.returncode == 0) == succeeds, process.output
    return process


def imported_by(verb, *arguments):
    """The top-level packages that a command imports, in any of its processes."""
    process = geoalloc(verb, *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    lines = (line for line in process.stderr.splitlines() if "import time:" in line)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


def copy_of_scripts(folder):
    """A checkout of launch/ alone, whose .venv installs nothing and leads to this one."""
    shutil.copytree(CHECKOUT / "launch", folder / "launch")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(CHECKOUT / name, folder)
    programs = folder / ".venv/bin"
    programs.mkdir(parents=True)
    (programs / "activate").write_text(f"PATH='{programs}':'{Path(sys.executable).parent}':$PATH")
    for name in ("pip", "python"):
        (programs / name).symlink_to(shutil.which("true"))
    return folder
