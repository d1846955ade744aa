"""Which code produced a result."""

import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from shutil import which

_PACKAGES = ("geoalloc", "torch", "lightning", "transformers", "numpy")


def versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    installed = {name: package.version for name, package in found.items() if package}
    return {"python": platform.python_version(), **installed}


def git_commit() -> str | None:
    """The commit of this checkout, or the one that pip installed from."""
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / ".git").exists() and which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        described = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
        return described.stdout.strip() or None
    for package in metadata.distributions(name="geoalloc"):
        source = json.loads(package.read_text("direct_url.json") or "{}")
        return source.get("vcs_info", {}).get("commit_id")
    return None
