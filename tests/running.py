"""Compose configs and run commands as a user would."""

import copy
import functools
import importlib
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile

from hydra import compose

from geoalloc.cli.command import parse, register
from geoalloc.cli.schema import checked
from geoalloc.config import Config

CHECKOUT = Path(__file__).parents[1]


def make_config(*overrides):
    return copy.deepcopy(_composed(*map(str, overrides)))


@functools.cache
def _composed(*overrides):
    register("train")
    return checked(compose("train", list(overrides)), Config)


def main(verb, *arguments):
    """Run a verb in this process. Its errors are raised."""
    importlib.import_module(f"geoalloc.{verb}").main(parse(verb, list(map(str, arguments))))


def command(verb, *arguments):
    return [sys.executable, "-m", f"geoalloc.{verb}", *map(str, arguments)]


def geoalloc(verb, *arguments, succeeds=True, env=None, cwd=None):
    """Run a verb in a real process. `output` holds both of its streams.

    Libraries read the environment when they are imported, so only the usual one starts warm.
    """
    if env is None and _environment() == _USUAL:
        process = _forked(verb, list(map(str, arguments)), cwd or Path.cwd())
    else:
        options = {"env": {**os.environ, **(env or {})}, "cwd": cwd, "timeout": 600, "text": True}
        process = subprocess.run(command(verb, *arguments), capture_output=True, **options)
    process.output = process.stdout + process.stderr
    assert (process.returncode == 0) == succeeds, process.output
    return process


def _environment():
    """Without what pytest and the libraries set for themselves."""
    ours = (
        "HF_",
        "WANDB_",
        "OMP_NUM",
        "CUDA_VISIBLE",
        "PYTHON",
        "PATH",
        "HOME",
        "XDG",
        "SLURM",
        "LC_",
    )
    return {name: value for name, value in os.environ.items() if name.startswith(ours)}


_USUAL = _environment()
_WARM = multiprocessing.get_context("forkserver")
_WARM.set_forkserver_preload(["tests.warm"])


def _run_warm(*arguments):
    importlib.import_module("tests.warm").run(*arguments)


def _forked(verb, arguments, cwd):
    with NamedTemporaryFile("r") as stdout, NamedTemporaryFile("r") as stderr:
        job = _WARM.Process(target=_run_warm, args=(verb, arguments, cwd, stdout.name, stderr.name))
        job.start()
        try:
            job.join(600)
        finally:
            job.kill()
        return subprocess.CompletedProcess(verb, job.exitcode, stdout.read(), stderr.read())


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
