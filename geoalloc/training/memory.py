"""The memory that a job needs at the least, and the share of its device that it may use."""

import gc
from collections.abc import Callable

import torch

from geoalloc.errors import require
from geoalloc.machine import Room, host_room
from geoalloc.model.loss import CHUNK_ROWS
from geoalloc.model.size import FAMILIES
from geoalloc.store import T
from geoalloc.training.hardware import Hardware
from geoalloc.training.job import Job

GIB = 2**30
_CONTEXT = 3 * GIB // 4  # allowed for what CUDA holds for each process, outside torch's allocator


def _parameters(job: Job) -> int:
    """Every rule has as many."""
    return job.size.parameters([job.size.width] * job.size.layers)


def _optimizer_bytes(job: Job) -> int:
    """AdamW keeps two moments, and Muon one. The user's own optimiser may keep none."""
    size, parameters = job.size, _parameters(job)
    embeddings = size.vocab * size.hidden * (1 if size.tied else 2)
    return {"adamw": 8 * parameters, "muon": 4 * (parameters + embeddings)}.get(
        job.train.optimizer, 0
    )


def bucket_bytes(job: Job, hardware: Hardware) -> int:
    """DDP's own copy of the gradients."""
    return 4 * _parameters(job) * hardware.ddp


def state_bytes(job: Job, hardware: Hardware) -> int:
    """Weights, gradients and the optimiser's state, all in float32. No microbatch changes it."""
    return 8 * _parameters(job) + _optimizer_bytes(job) + bucket_bytes(job, hardware)


def sequence_bytes(job: Job, hardware: Hardware) -> int:
    """The least that one sequence keeps for the backward pass, however well it is compiled."""
    size = job.size
    keys = size.hidden // size.heads * (size.kv_heads or size.heads)
    inner = (FAMILIES[size.family].ffn_matrices - 1) * size.width
    # The block's float32 input, then queries, keys, values, attention's output and the FFN's.
    per_layer = 4 * size.hidden + hardware.dtype.itemsize * (2 * (size.hidden + keys) + inner)
    return size.context * size.layers * per_layer


def room_on(device: torch.device, job: Job, hardware: Hardware) -> Room:
    """One process's share. It goes by the whole memory, and not by what is free just now."""
    runs = job.train.runs_per_card
    if device.type == "cpu":
        return host_room(runs * hardware.processes)
    card = torch.cuda.get_device_properties(device)
    return Room(max(0, card.total_memory // runs - _CONTEXT), f"the {card.name}")


def require_room(job: Job, hardware: Hardware) -> None:
    """Refuse a model that no microbatch would fit. It allocates nothing."""
    rows = min(job.size.context, CHUNK_ROWS[hardware.accelerator])
    logits = hardware.dtype.itemsize * rows * job.size.vocab  # one chunk of them
    one_pass = sequence_bytes(job, hardware) + logits
    needs = {hardware.first_device: state_bytes(job, hardware) + one_pass}
    # A GPU's weights and optimiser's state pass through the host on a resume.
    needs.setdefault(torch.device("cpu"), 4 * _parameters(job) + _optimizer_bytes(job))
    needs[torch.device("cpu")] += 8 * job.tokens_per_step // hardware.processes  # one batch
    runs = job.train.runs_per_card
    shared = f" for each of train.runs_per_card={runs} runs" if runs > 1 else ""
    for device, needed in needs.items():
        room = room_on(device, job, hardware)
        require(
            needed <= room.size,
            f"size={job.size.name} ({_parameters(job):,} parameters, context {job.size.context:,}) "
            f"does not fit in memory: even at microbatch 1 it needs at least {needed / GIB:,.1f} "
            f"GiB, and {room.source} leaves {room.size / GIB:,.1f} GiB{shared}. Choose a smaller "
            "size, or give it more memory.",
        )


def keep_to_share(device: torch.device, job: Job, hardware: Hardware) -> None:
    """Past its share this job then runs out of memory, where otherwise a neighbour might."""
    if device.type == "cuda" and job.train.runs_per_card > 1 and torch.backends.cuda.is_built():
        whole = torch.cuda.get_device_properties(device).total_memory
        share = room_on(device, job, hardware).size / whole
        torch.cuda.set_per_process_memory_fraction(share, device)


def is_out_of_memory(error: RuntimeError) -> bool:
    # The CUDA runtime, cuBLAS, Triton and the CPU's allocator each raise a plain RuntimeError.
    signs = ("out of memory", "ALLOC_FAILED", "DefaultCPUAllocator")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def unless_exhausted(work: Callable[[], T]) -> T | None:
    """None if memory ran out. Once this returns, no traceback holds the failed work's tensors."""
    try:
        return work()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return None


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
