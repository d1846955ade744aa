"""Run geoalloc's commands, and read their settings, as a user's shell would."""

import subprocess
import sys

from geoalloc.cli.command import parse

TIMEOUT = 3 * 3600  # seconds; `prepare` may have to download and measure a reference


def command(verb, *arguments):
    return [sys.executable, "-m", f"geoalloc.{verb}", *map(str, arguments)]


def geoalloc(verb, *arguments, status=0):
    """Run a verb in a new process and return all that it printed. Exit on any other status."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.run(command(verb, *arguments), timeout=TIMEOUT, **streams)
    if process.returncode != status:
        sys.exit(f"geoalloc {verb} ended with status {process.returncode}:\n{process.stdout}")
    return process.stdout


def config_of(*settings):
    """The checked config of `geoalloc train SETTINGS`."""
    (config,) = parse("train", settings).configs()
    return config
