"""What a run will use on this machine: device, precision, threads and compiler."""

import logging
import os
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from geoalloc.errors import require
from geoalloc.machine import cores, keep_freed_memory
from geoalloc.model.device import choose_device, device_name, has_bfloat16, usable_gpus
from geoalloc.training.job import Job
from geoalloc.training.settings import asked_precision

log = logging.getLogger(__name__)

# About a minute of one core's work, of which compiling saves a sixth in so small a model. It costs
# half a minute in a sweep's first run, and 3 seconds in each of the others.
_CPU_FLOPS_WORTH_COMPILING = 2e12
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


@dataclass(frozen=True)
class Hardware:
    accelerator: str  # cpu or cuda
    devices: int | list[int]
    precision: str
    threads: int  # for each process
    compile: bool
    ddp: bool

    @property
    def processes(self) -> int:
        return self.devices if isinstance(self.devices, int) else len(self.devices)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16-mixed" else torch.float32

    @property
    def first_device(self) -> torch.device:
        if self.accelerator == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", 0 if isinstance(self.devices, int) else self.devices[0])

    @property
    def name(self) -> str:
        device = device_name(self.first_device, self.threads)
        return device if self.processes == 1 else f"{self.processes} x {device}"

    def autocast(self) -> torch.autocast:
        """For forward passes outside Lightning's training step, in that step's precision."""
        mixed = self.dtype == torch.bfloat16
        return torch.autocast(self.accelerator, torch.bfloat16, mixed, cache_enabled=False)

    def activate(self) -> None:
        """Set up this process for training."""
        torch.set_num_threads(self.threads)
        if self.accelerator == "cuda":
            # Whoever asks for 32-true gets it; under autocast few float32 products remain.
            torch.set_float32_matmul_precision("high" if self.dtype.itemsize == 2 else "highest")
            if not any(map(os.environ.get, _ALLOCATOR_VARIABLES)):
                # Many widths leave gaps that the microbatch's trial, with two, does not see.
                # torch has read those variables by now, and has no public way to set this.
                torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        else:
            keep_freed_memory()


def choose_hardware(job: Job) -> Hardware:
    """Settle each `auto` among the job's settings, and refuse what this machine cannot do."""
    devices = job.trainer["devices"]
    first = choose_device(
        job.trainer["accelerator"],
        card=devices[0] if isinstance(devices, list) else 0,
        needs_gpu=f"size={job.size.name}" if job.size.needs_gpu else "",
    )
    gpus = usable_gpus() if first.type == "cuda" else 0
    if devices in ("auto", -1):
        devices = gpus or 1
    indices = range(devices) if isinstance(devices, int) else devices
    require(
        all(0 <= index < gpus for index in indices) if gpus else isinstance(devices, int),
        f"trainer.devices={devices} does not fit this machine, which has {gpus} usable GPUs.",
    )
    require(
        len(indices) <= job.train.batch_size,
        f"train.batch_size={job.train.batch_size} cannot be split over {len(indices)} devices.",
    )
    has_bf16 = gpus and all(has_bfloat16(torch.device("cuda", index)) for index in indices)
    precision = asked_precision(job.trainer)
    require(
        precision != "bf16-mixed" or has_bf16 or not gpus,
        "This GPU has no bfloat16. Use trainer.precision=auto or 32-true.",
    )
    if precision == "auto":
        precision = "bf16-mixed" if has_bf16 else "32-true"
    threads = min(torch.get_num_threads(), cores())
    return Hardware(
        accelerator="cuda" if gpus else "cpu",
        devices=devices,
        precision=precision,
        threads=max(1, threads // (len(indices) * job.train.runs_per_card)),
        compile=_should_compile(job, indices[0] if gpus else None),
        ddp=len(indices) > 1 or job.trainer["strategy"] == "ddp",
    )


def _should_compile(job: Job, gpu: int | None) -> bool:
    if job.train.compile is not None:
        return job.train.compile
    if gpu is None:
        if job.size.flops_per_token * job.budget < _CPU_FLOPS_WORTH_COMPILING:
            return False
    elif torch.cuda.get_device_capability(gpu)[0] < 7:  # Triton needs Volta or newer
        return False
    compiler = os.environ.get("CXX", "g++") if gpu is None else os.environ.get("CC", "gcc")
    if not shutil.which(compiler):
        missing = compiler
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing = "Python's headers (python3-dev)"
    else:
        return True
    log.warning("Training uncompiled, which is slower. Install %s to compile.", missing)
    return False
