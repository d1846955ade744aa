"""Choose a command's device, and explain why a GPU that is present cannot be used."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from geoalloc.errors import require
from geoalloc.logs import warn_once

_PCI = Path("/sys/bus/pci/devices")
_OLDEST_DRIVER = {13: 580, 12: 525, 11: 450}  # for each major version of CUDA
_BUILDS = "as https://pytorch.org/get-started/ shows, or delete .venv and run launch/install.sh"


def choose_device(
    asked: str = "auto", key: str = "trainer.accelerator", card: int = 0, needs_gpu: str = ""
) -> torch.device:
    """The device that the setting `key=asked` means: auto, cpu, gpu, cuda or cuda:N.

    `card` is the GPU to take where `asked` names none. Without a usable GPU, auto means the CPU,
    with a warning if the machine has a card. `needs_gpu` makes that an error, and is its subject.
    """
    if asked == "cpu":
        return torch.device("cpu")
    card, count = int(asked.partition(":")[2] or card), usable_gpus()
    require(
        not count or 0 <= card < count,
        f"{key}={asked}: there is no such GPU here as number {card}. This machine has {count} "
        f"usable GPUs, numbered from 0. Choose one of them, or use {key}=cpu.",
    )
    fault = _lack_of_kernels(card) if count else _why_no_gpu()
    if count and not fault:
        return torch.device("cuda", card)
    cause = fault or f"torch {torch.__version__} finds no CUDA GPU."
    require(asked == "auto", f"{key}={asked}: there is no such GPU here. {cause} Or use {key}=cpu.")
    instead = "Or" if fault else "Try launch/quickstart.sh (size=tiny data=sample), or"
    require(not needs_gpu, f"{needs_gpu} needs a GPU. {cause} {instead} insist with {key}=cpu.")
    if fault:
        warn_once(f"Warning: using the CPU. {fault} To choose the CPU, set {key}=cpu.")
    return torch.device("cpu")


def usable_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def device_name(device: torch.device, threads: int | None = None) -> str:
    """The card's name, or the processor's with the threads in use."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device.index)
    threads = threads or torch.get_num_threads()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {threads} thread{'s' * (threads > 1)}"


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Older cards and most CPUs only emulate it, slowly."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device.index)[0] >= 8


def _build() -> str:
    target = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    return f"torch {torch.__version__}, built for {target},"


def _lack_of_kernels(card: int) -> str | None:
    """Why this build of torch has no code for the card, or None. torch still calls it usable."""
    targets = " ".join(torch.cuda.get_arch_list()) if torch.version.cuda else ""
    if not (built := [int(each) for each in re.findall(r"_(\d+)", targets)]):
        return None
    major, minor = torch.cuda.get_device_capability(card)
    if 10 * major + minor < min(built):
        age, cuda = "old", "an older"
    elif major > max(built) // 10 and "compute_" not in targets:  # PTX runs on any later card
        age, cuda = "new", "a newer"
    else:
        return None
    return (
        f"{_build()} has no kernels for a card as {age} as the {torch.cuda.get_device_name(card)}. "
        f"Install a build for {cuda} CUDA, {_BUILDS}."
    )


@dataclass(frozen=True)
class _Card:
    name: str
    driver: str | None
    complaint: str = ""  # of nvidia-smi, if it gave no driver


def _nvidia_card() -> _Card | None:
    """The machine's first NVIDIA card, found without torch."""
    complaint = ""
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        try:
            answer = subprocess.run(query, capture_output=True, text=True, timeout=20)
            said = answer.stdout + answer.stderr
        except (OSError, subprocess.TimeoutExpired) as error:
            said = str(error)
        if found := re.search(r"^(.+), (\d+\.[\d.]+)", said, re.MULTILINE):
            return _Card(found[1], found[2])
        complaint = " ".join(said.split())[:200].rstrip(".")
    for slot in _PCI.glob("*"):
        vendor, kind = ((slot / name).read_text() for name in ("vendor", "class"))
        if vendor.startswith("0x10de") and kind.startswith("0x03"):  # NVIDIA, display controller
            return _Card(f"NVIDIA card in PCI slot {slot.name}", None, complaint)
    return _Card("NVIDIA card", None, complaint) if "mismatch" in complaint else None


def _why_no_gpu() -> str | None:
    """Why torch sees no GPU, and the fix. None if there is no card, or the user hid them all."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1", "NoDevFiles") or not (card := _nvidia_card()):  # the last is Slurm's
        return None
    if card.driver is None:
        said = f"nvidia-smi says: {card.complaint}" if card.complaint else "there is no nvidia-smi"
        return (
            f"{_build()} cannot use the {card.name}, since no driver answers ({said}). Install "
            "NVIDIA's driver and reboot; in a container or a Slurm job, ask for the GPU."
        )
    driver = int(card.driver.partition(".")[0])
    runs = next((cuda for cuda, oldest in _OLDEST_DRIVER.items() if driver >= oldest), None)
    built = int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None
    if runs is None:
        fix = f"Upgrade the driver to {_OLDEST_DRIVER.get(built or 0, 580)} or newer."
    elif built is None or built > runs:
        fix = f"Install a torch build for CUDA {runs}, {_BUILDS}."
        fix += f" Or upgrade the driver to one for CUDA {built}." if built else ""
    elif visible:
        fix = f"Check CUDA_VISIBLE_DEVICES={visible} against `nvidia-smi -L`."
    else:
        fix = "The driver suits this build, so check the permissions of /dev/nvidia*, or reboot."
    return f"{_build()} cannot use the {card.name}, whose driver is {card.driver}. {fix}"
