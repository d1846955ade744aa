"""`train.microbatch=auto`: on a GPU by trial passes, and on a CPU by calculation."""

import bisect
import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from geoalloc.model.decoder import build_decoder
from geoalloc.model.loss import CHUNK_ROWS, SummedLoss
from geoalloc.model.size import Size
from geoalloc.training import memory
from geoalloc.training.hardware import Hardware
from geoalloc.training.job import Job
from geoalloc.training.optimiser import optimiser_for

log = logging.getLogger(__name__)

_FILL = 0.9  # of the job's share; the rest is for the gaps that the allocator leaves
_CPU_ACTIVATIONS = 2 * memory.GIB  # a larger pass gains a CPU nothing
_EAGER_FACTOR = 5  # an eager pass holds less than this many times `sequence_bytes`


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


def calculated(job: Job, hardware: Hardware) -> int:
    """A CPU cannot be tried: the kernel grants any request, and kills the process later."""
    room = memory.room_on(torch.device("cpu"), job, hardware).size
    # Three float32 copies of a chunk of logits, and of the output layer's gradient.
    loss = 12 * job.size.vocab * (CHUNK_ROWS["cpu"] + job.size.hidden)
    spare = min(_CPU_ACTIVATIONS, _FILL * room - memory.state_bytes(job, hardware) - loss)
    most = spare / (_EAGER_FACTOR * memory.sequence_bytes(job, hardware))
    chosen = _largest(job, hardware, lambda rows: rows <= most)
    log.info("Microbatch %d, for a CPU.", chosen)
    return chosen


def stand_in_widths(size: Size, widest: int) -> list[int]:
    """Widths that need as much memory as any rule's whose widest FFN is `widest`.

    All rules keep the same activations, and differ in what the widest layer adds while its
    gradient is taken. That is worst in the last layer. Two distinct widths compile quickly.
    """
    others = size.layers - 1
    steps = math.ceil((size.layers * size.width - widest) / max(others, 1) / size.multiple)
    return [steps * size.multiple] * others + [widest]


class Trials:
    """Passes of a stand-in model, beside its gradients and its optimiser's state."""

    def __init__(
        self,
        job: Job,
        hardware: Hardware,
        device: torch.device,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self.job, self.hardware, self.device = job, hardware, device
        self.autocast = autocast
        free, _ = torch.cuda.mem_get_info(device)
        self.room = min(memory.room_on(device, job, hardware).size, free)

    def largest(self, widest: int) -> int:
        """At least 1. If even that does not fit, the first step says so."""
        gib = self.room / memory.GIB
        log.info("Trying microbatches in %.1f GiB, with FFNs up to %d wide.", gib, widest)
        chosen = memory.unless_exhausted(lambda: self._search(widest)) or 1
        memory.release()
        log.info("Microbatch %d is the largest that fits.", chosen)
        return chosen

    def _search(self, widest: int) -> int:
        size = self.job.size
        model = build_decoder(size, stand_in_widths(size, widest)).to(self.device)
        for weight in model.parameters():
            torch.nn.init.zeros_(weight)
            weight.grad = torch.randn_like(weight)  # the user's own optimiser may invert it
        optimiser = optimiser_for(self.job, model, self.hardware.dtype)
        optimiser.step()  # which allocates its state
        loss = SummedLoss(compile=self.hardware.compile)
        return _largest(self.job, self.hardware, lambda rows: self._fits(model, loss, rows))

    def _fits(self, model: Any, loss: SummedLoss, rows: int) -> bool:
        job, hardware, limit = self.job, self.hardware, _FILL * self.room
        if memory.state_bytes(job, hardware) + rows * memory.sequence_bytes(job, hardware) > limit:
            return False  # and nothing has to be compiled to learn it

        def peak() -> int:
            torch.cuda.reset_peak_memory_stats(self.device)
            tokens = torch.zeros(rows, job.size.context + 1, dtype=torch.int64, device=self.device)
            with self.autocast():
                summed = loss(model, tokens)
            summed.backward()
            return torch.cuda.max_memory_allocated(self.device)

        held = memory.unless_exhausted(peak)
        memory.release()
        return held is not None and held + memory.bucket_bytes(job, hardware) <= limit


def _largest(job: Job, hardware: Hardware, fits: Callable[[int], bool]) -> int:
    sizes = candidates(math.ceil(job.train.batch_size / hardware.processes), hardware.compile)
    return sizes[bisect.bisect_left(sizes, True, lo=1, key=lambda rows: not fits(rows)) - 1]
