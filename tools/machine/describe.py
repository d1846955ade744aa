"""Print what a bug report needs to know of this machine, and fail if torch cannot use the device
that the argument names: cuda or cpu."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil

CARD = "name,driver_version,compute_cap,memory.total,memory.used,power.limit,compute_mode"


def said_by(*command):
    if not shutil.which(command[0]):
        return f"there is no {command[0]}"
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:  # as nvidia-smi does on a card that has failed
        return f"{command[0]} gave no answer in a minute"
    return (process.stdout + process.stderr).strip()


def describe():
    packages = {f"{each.name}=={each.version}" for each in importlib.metadata.distributions()}
    facts = {
        "geoalloc": said_by("git", "describe", "--always", "--dirty"),
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Cores": len(os.sched_getaffinity(0)),
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Free disk": f"{shutil.disk_usage('.').free / 2**30:.0f} GiB",
        "Compiler": said_by(os.environ.get("CC", "gcc"), "--version").partition("\n")[0],
        "Python's headers": Path(sysconfig.get_path("include"), "Python.h").exists(),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "not set"),
        "Cards": said_by("nvidia-smi", f"--query-gpu={CARD}", "--format=csv"),
        "Packages": " ".join(sorted(packages, key=str.lower)),
    }
    for name, fact in facts.items():
        print(f"{name}: {fact}")


def try_device(asked):
    import torch

    from geoalloc.errors import UserError
    from geoalloc.model.device import choose_device, device_name

    print(f"torch: {torch.__version__}, CUDA {torch.version.cuda}")
    try:
        device = choose_device(asked)
    except UserError as refusal:
        raise SystemExit(str(refusal)) from None
    ones = torch.ones(64, 64, device=device)
    if (ones @ ones).mean().item() != 64:
        raise SystemExit(f"A matrix product is wrong on {device_name(device)}.")
    print(f"A matrix product is right on {device_name(device)}.")


if __name__ == "__main__":
    describe()
    try_device(sys.argv[1])
