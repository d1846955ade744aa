"""Imported once by a fork server, so that a command's process spends no time on imports."""

import importlib
import os
import sys

from geoalloc.__main__ import VERBS
from geoalloc.cli.command import run_verb
from geoalloc.processes import preload

preload()
for module in (*(f"geoalloc.{verb}" for verb in VERBS), "matplotlib.figure", "pandas"):
    importlib.import_module(module)


def run(verb, arguments, cwd, stdout, stderr):
    os.chdir(cwd)
    sys.path.insert(0, str(cwd))  # as `python -m` does
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    run_verb(verb, arguments)
