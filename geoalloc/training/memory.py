"""Whether a run fits in memory, and the largest microbatch that does.

`train.microbatch=auto` is found by trial passes on a GPU, and by calculation on a CPU.
"""

import bisect
import gc
import logging
import math
from collections.abc import Callable

import torch

from geoalloc.errors import require
from geoalloc.machine import Room, host_room
from geoalloc.model.decoder import build_decoder
from geoalloc.model.loss import CHUNK_ROWS, SummedLoss
from geoalloc.model.size import Size
from geoalloc.store import T
from geoalloc.training.hardware import Hardware
from geoalloc.training.job import Job
from geoalloc.training.optimisers import optimiser_for

log = logging.getLogger(__name__)

GIB = 2**30
_CUDA_CONTEXT = 3 * GIB // 4  # what CUDA holds for each process, outside torch's allocator
_FILL = 0.9  # of the job's share; the rest is for the gaps that the allocator leaves
_CPU_ACTIVATIONS = 2 * GIB  # a larger pass gains a CPU nothing
_EAGER_FACTOR = 5  # an eager pass holds less than this many times `sequence_bytes`


def _bucket_bytes(job: Job, hardware: Hardware) -> int:
    """DDP's own copy of the gradients."""
    return 4 * job.parameters * hardware.ddp


def state_bytes(job: Job, hardware: Hardware) -> int:
    """Weights, gradients and the optimiser's state, all in float32. No microbatch changes it."""
    return 8 * job.parameters + job.optimizer_bytes + _bucket_bytes(job, hardware)


def _room_on(device: torch.device, job: Job, hardware: Hardware) -> Room:
    """One process's share of the device's whole memory, whatever is free just now."""
    runs = job.train.runs_per_card
    if device.type == "cpu":
        return host_room(runs * hardware.processes)
    card = torch.cuda.get_device_properties(device)
    return Room(max(0, card.total_memory // runs - _CUDA_CONTEXT), f"the {card.name}")


def require_room(job: Job, hardware: Hardware) -> None:
    """Refuse a model that no microbatch would fit. It allocates nothing."""
    rows = min(job.size.context, CHUNK_ROWS[hardware.accelerator])
    logits = hardware.dtype.itemsize * rows * job.size.vocab  # one chunk of them
    one_pass = job.sequence_bytes(hardware.dtype.itemsize) + logits
    needs = {hardware.first_device: state_bytes(job, hardware) + one_pass}
    # A GPU's weights and optimiser's state pass through the host on a resume.
    needs.setdefault(torch.device("cpu"), 4 * job.parameters + job.optimizer_bytes)
    needs[torch.device("cpu")] += 8 * job.tokens_per_step // hardware.processes  # one batch
    runs = job.train.runs_per_card
    shared = f" for each of train.runs_per_card={runs} runs" if runs > 1 else ""
    for device, needed in needs.items():
        room = _room_on(device, job, hardware)
        require(
            needed <= room.size,
            f"size={job.size.name} ({job.parameters:,} parameters, context {job.size.context:,}) "
            f"does not fit in memory: even at microbatch 1 it needs at least {needed / GIB:,.1f} "
            f"GiB, and {room.source} leaves {room.size / GIB:,.1f} GiB{shared}. Choose a smaller "
            "size, or give it more memory.",
        )


def keep_to_share(device: torch.device, job: Job, hardware: Hardware) -> None:
    """Cap this process at its share of the card, so that it cannot starve another run there."""
    if device.type == "cuda" and job.train.runs_per_card > 1 and torch.backends.cuda.is_built():
        whole = torch.cuda.get_device_properties(device).total_memory
        share = _room_on(device, job, hardware).size / whole
        torch.cuda.set_per_process_memory_fraction(share, device)


def is_out_of_memory(error: RuntimeError) -> bool:
    # The CUDA runtime, cuBLAS, Triton and the CPU's allocator each raise a plain RuntimeError.
    signs = ("out of memory", "ALLOC_FAILED", "DefaultCPUAllocator")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def unless_exhausted(work: Callable[[], T]) -> T | None:
    """What `work` returns, or None if memory ran out. No traceback then holds its tensors."""
    try:
        return work()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return None


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def candidates(rows: int, compiled: bool) -> list[int]:
    """The microbatches worth having for a batch of `rows`, in rising order.

    Each splits it evenly into some number of passes. A shorter last pass would have every block
    compiled twice, so a divisor of the batch stands in for those below twice its size.
    """
    even = sorted({math.ceil(rows / passes) for passes in range(1, rows + 1)})
    divisors = [each for each in even if rows % each == 0] if compiled else []
    return [
        each for each in even if each in divisors or not any(d < each < 2 * d for d in divisors)
    ]


def _largest(job: Job, hardware: Hardware, fits: Callable[[int], bool]) -> int:
    """The largest candidate that fits, or 1. If even that does not, the first step says so."""
    sizes = candidates(math.ceil(job.train.batch_size / hardware.processes), hardware.compile)
    return sizes[bisect.bisect_left(sizes, True, lo=1, key=lambda rows: not fits(rows)) - 1]


def cpu_microbatch(job: Job, hardware: Hardware) -> int:
    """Calculated, since a trial shows nothing: the kernel grants any request, and kills later."""
    room = _room_on(torch.device("cpu"), job, hardware).size
    # Three float32 copies of a chunk of logits, and of the output layer's gradient.
    loss = 12 * job.size.vocab * (CHUNK_ROWS["cpu"] + job.size.hidden)
    spare = min(_CPU_ACTIVATIONS, _FILL * room - state_bytes(job, hardware) - loss)
    most = spare / (_EAGER_FACTOR * job.sequence_bytes(hardware.dtype.itemsize))
    chosen = _largest(job, hardware, lambda rows: rows <= most)
    log.info("Microbatch %d, for a CPU.", chosen)
    return chosen


def gpu_microbatch(job: Job, hardware: Hardware, device: torch.device, widest: int) -> int:
    """The largest that fits any rule whose FFNs are at most `widest` wide, by trial passes."""
    room = min(_room_on(device, job, hardware).size, torch.cuda.mem_get_info(device)[0])
    log.info("Trying microbatches in %.1f GiB, with FFNs up to %d wide.", room / GIB, widest)
    widths = _stand_in_widths(job.size, widest)
    chosen = unless_exhausted(lambda: _try_passes(job, hardware, device, widths, _FILL * room)) or 1
    release()
    log.info("Microbatch %d is the largest that fits.", chosen)
    return chosen


def _stand_in_widths(size: Size, widest: int) -> list[int]:
    """Widths that need as much memory as any rule's whose widest FFN is `widest`.

    All rules keep the same activations, and differ in what the widest layer adds while its
    gradient is taken. That is worst in the last layer.
    """
    others = size.layers - 1
    steps = math.ceil((size.layers * size.width - widest) / max(others, 1) / size.multiple)
    return [steps * size.multiple] * others + [widest]


def _try_passes(
    job: Job, hardware: Hardware, device: torch.device, widths: list[int], limit: float
) -> int:
    """The largest microbatch whose pass, gradients and optimiser state stay in `limit` bytes."""
    model = build_decoder(job.size, widths).to(device)
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
        weight.grad = torch.randn_like(weight)  # the user's own optimiser may invert it
    optimiser = optimiser_for(job, model, hardware.dtype)
    optimiser.step()  # which allocates its state
    loss = SummedLoss(compile=hardware.compile)

    def peak(rows: int) -> int:
        torch.cuda.reset_peak_memory_stats(device)
        tokens = torch.zeros(rows, job.size.context + 1, dtype=torch.int64, device=device)
        with hardware.autocast():
            summed = loss(model, tokens)
        summed.backward()
        return torch.cuda.max_memory_allocated(device)

    def fits(rows: int) -> bool:
        if state_bytes(job, hardware) + rows * job.sequence_bytes(hardware.dtype.itemsize) > limit:
            return False  # and nothing has to be compiled to learn it
        held = unless_exhausted(lambda: peak(rows))
        release()
        return held is not None and held + _bucket_bytes(job, hardware) <= limit

    return _largest(job, hardware, fits)
