"""What training is given, and what timing it gives back. Importing it needs no torch."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from geoalloc.model.size import FAMILIES, Size
from geoalloc.probes.settings import Measure
from geoalloc.store import Settings
from geoalloc.training.settings import Logger, Train
from geoalloc.user_code import UserFunction


@dataclass(frozen=True)
class Job:
    root: Path
    size: Size
    train: Train
    trainer: Settings  # Lightning's own arguments
    seed: int
    replicate: int
    logger: Logger
    measure: Measure  # for `train.geometry`
    command: Settings  # every setting, to be written down and never read
    own_optimizer: UserFunction | None = None  # what `train.optimizer` names, if not one of ours
    widest_ffn: int = 0  # in any rule of its sweep, for `train.microbatch=auto`
    statistics: dict[str, UserFunction] = field(default_factory=dict)  # for `train.geometry`

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.size.context

    @property
    def steps(self) -> int:
        return self.train.steps or math.ceil(self.train.tokens / self.tokens_per_step)

    @property
    def budget(self) -> int:
        """Tokens that the run predicts: the request, rounded up to whole steps."""
        return self.steps * self.tokens_per_step

    @property
    def parameters(self) -> int:
        """The count at uniform widths, which every rule keeps to."""
        return self.size.parameters([self.size.width] * self.size.layers)

    @property
    def optimizer_bytes(self) -> int:
        """AdamW keeps two moments, and Muon one. The user's own optimiser may keep none."""
        kept = {"adamw": 8 * self.parameters, "muon": 4 * (self.parameters + self.size.embeddings)}
        return kept.get(self.train.optimizer, 0)

    def sequence_bytes(self, itemsize: int) -> int:
        """The least that one sequence keeps for the backward pass, however well it is compiled."""
        size = self.size
        inner = (FAMILIES[size.family].ffn_matrices - 1) * size.width
        # The block's float32 input, then queries, keys, values, attention's output and the FFN's.
        per_layer = 4 * size.hidden + itemsize * (2 * (size.hidden + size.kv_width) + inner)
        return size.context * size.layers * per_layer


@dataclass(frozen=True)
class Timing:
    """What `bench` finds. The two errors are those of the fast path, against the plain one."""

    setup: str
    tokens_per_second: float
    share_of_peak: float
    peak_memory_gib: float
    run_hours: float
    peak_tflops: float
    outside_step: float
    optimizer_share: float  # of a step
    microbatch: int
    loss_error: float
    gradient_error: float
