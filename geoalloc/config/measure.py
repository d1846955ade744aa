"""`reference.*` and `measure.*`: which model is measured, and how."""

import re
from dataclasses import dataclass

from geoalloc.config.fields import (
    MAX_SEQUENCE,
    MAX_SEQUENCES,
    at_least,
    at_most,
    hashed,
    one_of,
    positive,
    unhashed,
)
from geoalloc.system.errors import require
from geoalloc.system.store import Settings
from geoalloc.system.user_code import check_target

STATISTICS = ("topo", "gromov", "shift")
# Measured only for a rule that reads them. No statistic of a user's can have a hyphen in its name.
BLOCK_INFLUENCE, EFFECTIVE_RANK = ON_DEMAND = ("block-influence", "effective-rank")
SPACES = ("raw", "sphere", "hyper")
DTYPES = ("auto", "float32", "bfloat16")

MIN_TOKENS = 16  # of a sequence or a cloud: fewer hold next to no loops
_MAX_POINTS = 2**14  # a cloud's distances then take 2 GiB, and its loops far more


@dataclass
class Reference:
    # Counts by commit or by content.
    source: str = unhashed(
        "openai-community/gpt2",
        "The model to measure: a hub id, or the folder of a model, adapter or finished run. "
        "A profile's JSON file can stand in for it.",
    )
    revision: str | None = unhashed(None, "A hub branch, tag or commit. By default main.")
    merge_adapter: bool | None = unhashed(
        None,
        "For an adapter that lies beside full weights: true if they are its base, and false if "
        "they already include it.",
    )
    dtype: str = hashed(
        "auto",
        "auto, float32 or bfloat16. auto takes a stored profile in either, and otherwise bfloat16 "
        "on a GPU that has it.",
    )
    device: str = unhashed(
        "auto", "auto, cpu, cuda or cuda:N. auto takes a GPU unless trainer.accelerator=cpu."
    )
    trust_remote_code: bool = unhashed(False, "Allow the model's own Python code to run.")
    allow_pickle: bool = unhashed(
        False, "Allow weights in pytorch_model.bin, if there are no safetensors."
    )
    purge: bool = unhashed(False, "Afterwards, delete the files that this command downloaded.")

    def __post_init__(self) -> None:
        require(self.source, "reference.source must name a hub id, a folder or a profile file.")
        one_of("reference.dtype", self.dtype, DTYPES)
        require(
            re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device),
            f"reference.device must be auto, cpu, cuda or cuda:N, not {self.device!r}.",
        )


@dataclass
class Measure:
    sequences: int = hashed(
        8, "Held-out sequences. Each gives one cloud of token states in each layer."
    )
    length: int = hashed(512, "Tokens in each sequence, or the model's context if that is shorter.")
    points: int = hashed(256, "Tokens sampled from each sequence for its cloud.")
    epsilon: float = hashed(
        1e-4, "ε, the weight of the entropy term in gromov. Identical clouds score ε log(points)."
    )
    distinct_tokens: bool = hashed(False, "Keep only the first token of each id in a cloud.")
    seed: int = hashed(0, "Chooses the documents and the tokens.")
    # The user's own; each has its own fingerprint.
    statistics: Settings = unhashed(
        {}, "Your own statistics: +measure.statistics.NAME._target_=module.function."
    )

    def __post_init__(self) -> None:
        at_least("measure.sequences", self.sequences, 1)
        at_least("measure.length", self.length, MIN_TOKENS + 1)
        at_least("measure.points", self.points, MIN_TOKENS)
        at_most("measure.sequences", self.sequences, MAX_SEQUENCES)
        at_most("measure.length", self.length, MAX_SEQUENCE)
        at_most("measure.points", min(self.points, self.length), _MAX_POINTS)
        positive("measure.epsilon", self.epsilon)
        at_least("measure.seed", self.seed, 0)
        for name, entry in self.statistics.items():
            check_statistic_name(name)
            check_target(f"measure.statistics.{name}", entry)


def check_statistic_name(name: str) -> None:
    require(
        str(name).isidentifier() and name not in STATISTICS,
        f"A statistic cannot be named {name!r}. Use letters, digits and underscores, and none of "
        f"{', '.join(STATISTICS)}.",
    )
