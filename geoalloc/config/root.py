"""The settings that every verb but `report` and `export` takes."""

from dataclasses import dataclass, field
from pathlib import Path

from geoalloc.config import trainer
from geoalloc.config.allocation import Allocation
from geoalloc.config.bench import Bench
from geoalloc.config.calibrate import Calibrate
from geoalloc.config.data import Data
from geoalloc.config.diagnose import Diagnose
from geoalloc.config.families import FAMILIES
from geoalloc.config.fields import at_least, unhashed
from geoalloc.config.measure import Measure, Reference
from geoalloc.config.search import SearchSettings
from geoalloc.config.size import Size
from geoalloc.config.train import Logger, Train
from geoalloc.config.trainer import check_trainer
from geoalloc.system.errors import require
from geoalloc.system.store import Settings


@dataclass
class Config:
    root: str = unhashed("outputs")
    seed: int = unhashed(0)  # names the run's folder, as `replicate` does
    replicate: int = unhashed(0)
    dry_run: bool = unhashed(False)
    experiment: str | None = unhashed(None)
    out: str | None = unhashed(None)  # a JSON file, to which allocate writes the widths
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
    trainer: Settings = unhashed(trainer.DEFAULTS)  # the protocol holds the precision
    logger: Logger = field(default_factory=Logger)

    def __post_init__(self) -> None:
        at_least("seed", self.seed, 0)
        at_least("replicate", self.replicate, 0)
        check_trainer(self.trainer)
        require(
            not (self.train.zero_init and FAMILIES[self.size.family].normed_updates),
            f"size.family={self.size.family} normalises what its projections give, so they cannot "
            "start at zero, as recipe=muon has them. Add train.zero_init=false.",
        )

    @property
    def root_path(self) -> Path:
        return Path(self.root).expanduser()
