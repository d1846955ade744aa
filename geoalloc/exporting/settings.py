"""The settings of `geoalloc.export`."""

from dataclasses import dataclass
from pathlib import Path

from geoalloc.errors import require
from geoalloc.settings import check_bounds, unhashed

FORMATS = ("padded", "compact", "gguf")
_FILES = (".gguf", ".safetensors", ".onnx", ".pt", ".pth", ".bin", ".ckpt", ".zip", ".tar", ".gz")


@dataclass
class ExportConfig:
    run: str = unhashed("", "The folder of one finished run.")
    out: str = unhashed("", "A new or empty folder to write, or a new .gguf file.")
    root: str = unhashed("outputs", "The folder that takes this command's log.")
    format: str = unhashed(
        "auto",
        "What to write: padded (a stock transformers model, every FFN at the widest width), "
        "compact (transformers at the trained widths, with its own modelling file) or gguf "
        "(for llama.cpp). auto means gguf if out ends in .gguf, and otherwise padded.",
        choices=FORMATS,
    )

    def __post_init__(self) -> None:
        suffix = Path(self.out).suffix.lower()
        if self.format == "auto":
            self.format = "gguf" if suffix == ".gguf" else "padded"
        check_bounds(self)
        require(
            self.format == "gguf" or suffix not in _FILES,
            f"out={self.out} names a file, and format={self.format} writes a folder. Drop the "
            f"{suffix}, or for llama.cpp use format=gguf out=model.gguf.",
        )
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
