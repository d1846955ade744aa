"""The settings of `geoalloc.export`."""

from dataclasses import dataclass
from pathlib import Path

from geoalloc.config.fields import unhashed
from geoalloc.system.errors import require


@dataclass
class ExportConfig:
    run: str = unhashed("", "The folder of one finished run.")
    out: str = unhashed("", "A new or empty folder to write.")
    root: str = unhashed("outputs", "The folder that takes this command's log.")

    def __post_init__(self) -> None:
        require(self.run, "Name the run to export: run=outputs/runs/SIZE/RULE/seed0.")
        require(self.out, "Name the folder to write: out=my-model.")
        require(self.run_path.is_dir(), f"run={self.run} is not a folder. Check the path.")
        out = self.out_path
        require(
            not out.exists() or (out.is_dir() and not any(out.iterdir())),
            f"out={self.out} is in use, and export overwrites nothing. Give a new or empty folder.",
        )
        # The finished export takes the place of `out`, so nothing else may live there.
        for name, folder in (("current folder", Path()), ("logs", Path(self.root).expanduser())):
            require(
                not folder.resolve().is_relative_to(out),
                f"out={self.out} would hold the {name}. Give a new folder.",
            )

    @property
    def run_path(self) -> Path:
        return Path(self.run).expanduser()

    @property
    def out_path(self) -> Path:
        return Path(self.out).expanduser().resolve()
