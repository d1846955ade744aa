"""The settings of `geoalloc.status`."""

from dataclasses import dataclass, field
from pathlib import Path

from geoalloc.config.fields import unhashed
from geoalloc.config.report import Filters
from geoalloc.system.errors import require


@dataclass
class StatusConfig:
    root: str = unhashed("outputs", "The folder that the runs are trained under.")
    only: Filters = field(default_factory=Filters)

    def __post_init__(self) -> None:
        require(
            self.root_path.is_dir(),
            f"root={self.root} is not a folder. Give the root= that the runs are trained with.",
        )

    @property
    def root_path(self) -> Path:
        return Path(self.root).expanduser()
