"""Speed figures, the same in a run's logs and in `bench`."""

import resource
import sys
import time

import torch

from geoalloc.training.job import Job


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of a few large square matrix products, measured now."""
    # Most CPUs emulate bfloat16, a hundred times slower.
    side = 8192 if device.type == "cuda" else 1024 if dtype == torch.float32 else 256
    # Zeros draw less power than real data, and so would read too high.
    generator = torch.Generator(device).manual_seed(0)
    left, right, out = torch.randn(3, side, side, generator=generator, device=device, dtype=dtype)
    best = float("inf")
    deadline = time.perf_counter() + 0.25
    for attempt in range(50):
        start = time.perf_counter()
        torch.mm(left, right, out=out)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        best = min(best, time.perf_counter() - start)
        if attempt and time.perf_counter() > deadline:
            break
    return 2 * side**3 / best


def peak_memory_gib(device: torch.device) -> float:
    """The most that this process has held: tensors on a GPU, resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def speed_figures(
    job: Job, step_seconds: float, peak_flops: float, device: torch.device
) -> dict[str, float]:
    """`peak_flops` is that of all the run's devices together."""
    tokens_per_second = job.tokens_per_step / step_seconds
    return {
        "tokens_per_second": tokens_per_second,
        "share_of_peak": tokens_per_second * job.size.flops_per_token / peak_flops,
        "peak_memory_gib": peak_memory_gib(device),
        "run_hours": job.steps * step_seconds / 3600,
    }
