"""The settings that the verbs which train or measure take."""

from dataclasses import dataclass, field
from pathlib import Path

from geoalloc.allocation.settings import Allocation
from geoalloc.data.settings import Data
from geoalloc.errors import require
from geoalloc.model.size import FAMILIES, Size
from geoalloc.probes.settings import Measure
from geoalloc.reference.settings import Calibrate, Diagnose, Reference
from geoalloc.searching.stored import SearchSettings
from geoalloc.settings import MAX_STEPS, MAX_TOKENS, check_bounds, unhashed
from geoalloc.store import Settings
from geoalloc.training import settings as trainer
from geoalloc.training.settings import Bench, Logger, Train, check_trainer


@dataclass
class Config:
    root: str = unhashed("outputs", "The folder under which everything is stored.")
    # Names the run's folder, as `replicate` does.
    seed: int = unhashed(
        0,
        "Chooses the initial weights and the order of batches. Runs of one seed are paired.",
        ge=0,
        le=2**128,
    )
    replicate: int = unhashed(
        0,
        "Above 0, trains the same seed again, to measure the noise of the hardware.",
        ge=0,
        le=2**128,
    )
    dry_run: bool | str = unhashed(
        False, "true prices the runs and trains nothing. list also lists each, however many."
    )
    table: str | None = unhashed(
        None, "For search: a CSV file in which to ask your own trainer for the runs' losses."
    )
    experiment: str | None = unhashed(
        None, "The name of the preset sweep. Choose it with experiment=NAME."
    )
    out: str | None = unhashed(None, "For allocate: a JSON file to write the widths to.")
    allocation: Allocation = field(default_factory=Allocation)
    size: Size = field(default_factory=Size)
    data: Data = field(default_factory=Data)
    reference: Reference = field(default_factory=Reference)
    measure: Measure = field(default_factory=Measure)
    diagnose: Diagnose = field(default_factory=Diagnose)
    calibrate: Calibrate = field(default_factory=Calibrate)
    search: SearchSettings = field(default_factory=SearchSettings)
    bench: Bench = field(default_factory=Bench)
    train: Train = field(default_factory=Train)
    # The protocol holds the precision.
    trainer: Settings = unhashed(
        trainer.DEFAULTS,
        "Arguments of Lightning's Trainer. Add one that has no value here with a plus.",
        inner=trainer.PASSED,
    )
    logger: Logger = field(default_factory=Logger)

    def __post_init__(self) -> None:
        check_bounds(self)
        require(self.dry_run in (True, False, "list"), "dry_run must be true, false or list.")
        per_step = self.train.batch_size * self.size.context
        steps = self.train.steps or self.train.tokens // per_step
        require(
            steps <= MAX_STEPS and steps * per_step <= MAX_TOKENS,
            f"The budget of {steps:,.0f} steps of {per_step:,} tokens must be at most "
            f"{MAX_STEPS:,} steps and {MAX_TOKENS:,} tokens.",
        )
        check_trainer(self.trainer)
        require(
            not (self.train.zero_init and FAMILIES[self.size.family].normed_updates),
            f"size.family={self.size.family} normalises what its projections give, so they cannot "
            "start at zero, as recipe=muon has them. Add train.zero_init=false.",
        )

    @property
    def root_path(self) -> Path:
        return Path(self.root).expanduser()
