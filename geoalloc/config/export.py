"""The settings of `geoalloc.export`."""

from dataclasses import dataclass
from pathlib import Path

from geoalloc.config.fields import one_of, unhashed
from geoalloc.system.errors import require

FORMATS = ("padded", "compact", "gguf")


@dataclass
class ExportConfig:
    run: str = unhashed("", "The folder of one finished run.")
    out: str = unhashed("", "A new or empty folder to write. With format=gguf, a new file.")
    root: str = unhashed("outputs", "The folder that takes this command's log.")
    format: str = unhashed(
        "padded",
        "What to write: padded (a stock transformers model, every FFN at the widest width), "
        "compact (transformers at the trained widths, with its own modelling file) or gguf "
        "(llama.cpp at the trained widths).",
    )

    def __post_init__(self) -> None:
        one_of("format", self.format, FORMATS)
        kind, example = ("file", "model.gguf") if self.format == "gguf" else ("folder", "my-model")
        require(self.run, "Name the run to export: run=outputs/runs/SIZE/RULE/seed0.")
        require(self.out, f"Name the {kind} to write: out={example}.")
        require(self.run_path.is_dir(), f"run={self.run} is not a folder. Check the path.")
        out = self.out_path
        require(
            not out.exists() or (kind == "folder" and out.is_dir() and not any(out.iterdir())),
            f"out={self.out} is in use, and export overwrites nothing. Name a new {kind}.",
        )
        require(not out.is_mount(), f"out={self.out} is a mount point. Name a folder inside it.")
        # The finished export takes the place of `out`, so nothing else may live there.
        for name, folder in (("current folder", Path()), ("logs", Path(self.root).expanduser())):
            require(
                not folder.resolve().is_relative_to(out),
                f"out={self.out} would hold the {name}. Name a new {kind}.",
            )

    @property
    def run_path(self) -> Path:
        return Path(self.run).expanduser()

    @property
    def out_path(self) -> Path:
        return Path(self.out).expanduser().resolve()
