"""The settings of `geoalloc.evaluate`."""

import re
from dataclasses import dataclass, field, fields
from pathlib import Path

from geoalloc.data.settings import HELD_OUT, Data
from geoalloc.errors import require
from geoalloc.reporting.settings import Filters
from geoalloc.settings import check_bounds, hashed, unhashed

OWN_TEXT = "validation"
DEFAULT_TOKENS = 5_000_000
NOT_SCORING = ("seed", "validation_share", "probe_share", "validation_path", "validation_split")
_MOST_TOKENS = 2 * 10**8  # they are held in memory
_UNUSED = "For training only."


@dataclass
class ScoredData(Data):
    """`data.*` for evaluate. It scores all the text, so settings that split it are refused."""

    kind: str = hashed(
        OWN_TEXT,
        "Where the text comes from: data=NAME sets it. By default each run's own.",
        choices=(OWN_TEXT, "sample", "files", "hub", "tokens"),
    )
    split: str = hashed(
        HELD_OUT, "For a hub dataset: the split to score. auto is the one that is held out, if any."
    )
    seed: int = hashed(0, _UNUSED)
    validation_share: float = hashed(Data().validation_share, _UNUSED)
    probe_share: float = hashed(Data().probe_share, _UNUSED)
    validation_path: str | None = unhashed(None, _UNUSED)
    validation_split: str | None = unhashed(None, _UNUSED)
    max_tokens: float | None = unhashed(
        None,
        f"The most tokens to score. By default {DEFAULT_TOKENS:,}, or those of val_loss.",
        ge=1,
        le=_MOST_TOKENS,
    )

    def __post_init__(self) -> None:
        check_bounds(self, "data")
        plain = Data()
        if self.kind == OWN_TEXT:  # Hydra takes its defaults from such an instance
            plain.split = HELD_OUT
        elif self.kind != "hub" and self.split == HELD_OUT:
            self.split = plain.split
        changed = [
            key.name for key in fields(self) if vars(self)[key.name] != vars(plain)[key.name]
        ]
        for key in changed:
            require(
                key not in NOT_SCORING,
                f"data.{key} is for training. evaluate scores all the text at data.path.",
            )
            require(
                self.kind != OWN_TEXT or key in ("kind", "max_tokens"),
                f"data.{key} needs a source of text. Add data=files, data=hub or data=tokens.",
            )
        require(
            not Path(self.path or ".").match(f"text/*-{'[0-9a-f]' * 10}/validation.jsonl"),
            f"{self.path} is geoalloc's own record of held-out text, and no corpus. To score each "
            "run on its own validation text, leave out data= and data.path=.",
        )
        if self.kind != OWN_TEXT:
            super().__post_init__()


@dataclass
class EvaluateConfig:
    root: str = unhashed("outputs", "The folder that the runs were trained under.")
    name: str | None = unhashed(
        None,
        "What report metric= will call it. By default the corpus's or task's name, or speed. If "
        "one command scores several things, the text is NAME, and the rest NAME_TASK and "
        "NAME_speed.",
    )
    data: ScoredData = field(default_factory=ScoredData)
    tasks: list[str] = unhashed([], "Tasks of lm-evaluation-harness: their names, or YAML files.")
    include_path: str | None = unhashed(None, "A folder of your own tasks, to find them by name.")
    fewshot: int | None = hashed(
        None, "Examples before each question. By default the task's own.", ge=0, le=4096
    )
    limit: int | None = hashed(None, "The most questions of each task. By default all.", ge=1)
    speed: bool = unhashed(False, "Time inference, and count its memory, beside uniform widths.")
    speed_batch: int = hashed(1, "Sequences that are run at once for speed=true.", ge=1, le=4096)
    device: str = unhashed("auto", "auto, cpu, cuda or cuda:N.")
    precision: str = hashed(
        "auto",
        "32-true, bf16-mixed, or auto: the run's own on a GPU with bfloat16, else 32-true.",
        choices=("auto", "32-true", "bf16-mixed"),
    )
    microbatch: int | None = unhashed(
        None,
        "Sequences in one pass over text or tasks. By default as many as make 8,192 tokens. Lower "
        "it if memory runs out.",
        ge=1,
        le=4096,
    )
    only: Filters = field(default_factory=Filters)

    def __post_init__(self) -> None:
        require(
            self.name is None or re.fullmatch(r"\w[\w-]{0,59}", self.name),
            f"name={self.name} must be up to 60 letters, digits, underscores and hyphens.",
        )
        require(all(self.tasks), "tasks= has an empty name. Write tasks=[A] or tasks=[A,B].")
        for key in ("include_path", "fewshot", "limit"):
            require(self.tasks or getattr(self, key) is None, f"{key} is for tasks=[...].")
        require(self.speed or self.speed_batch == 1, "speed_batch is for speed=true.")
        require(
            self.wants_text or self.data.max_tokens is None,
            "data.max_tokens is for text. Add data=files, or use limit= for tasks.",
        )
        require(
            not self.include_path or Path(self.include_path).expanduser().is_dir(),
            f"include_path={self.include_path} is not a folder. Check the path.",
        )
        check_bounds(self)
        require(
            re.fullmatch(r"auto|cpu|gpu|cuda(:\d+)?", self.device),
            f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}.",
        )
        require(
            self.root_path.is_dir(),
            f"root={self.root} is not a folder. Give the root= that the runs were trained with.",
        )

    @property
    def root_path(self) -> Path:
        return Path(self.root).expanduser()

    @property
    def wants_text(self) -> bool:
        return self.data.kind != OWN_TEXT or not (self.tasks or self.speed)
