"""The settings of `geoalloc.report`."""

from dataclasses import dataclass
from pathlib import Path

from geoalloc.config.fields import unhashed
from geoalloc.errors import require


@dataclass
class ReportConfig:
    root: str = unhashed("outputs")
    out: str | None = unhashed(None)  # by default, report/ under the root
    baseline: str = unhashed("uniform")  # a rule's name, or NAME-FP for one of its variants

    def __post_init__(self) -> None:
        require(self.baseline, "baseline must name a rule, such as uniform.")
        # Checked before Hydra makes the folder for its logs.
        require(
            self.root_path.is_dir(),
            f"root={self.root} is not a folder. Give the root= that the runs were trained with.",
        )
        require(not self.out_path.is_file(), f"out={self.out_path} is a file. Give a folder.")

    @property
    def root_path(self) -> Path:
        return Path(self.root).expanduser()

    @property
    def out_path(self) -> Path:
        return Path(self.out).expanduser() if self.out else self.root_path / "report"
