"""`reference.*`, `diagnose.*` and `calibrate.*`."""

import re
from dataclasses import dataclass
from itertools import pairwise

from geoalloc.errors import require
from geoalloc.settings import MAX_SEQUENCE, MAX_SEQUENCES, check_bounds, hashed, unhashed

DTYPES = ("auto", "float32", "bfloat16")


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
        choices=DTYPES,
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
        check_bounds(self, "reference")
        require(self.source, "reference.source must name a hub id, a folder or a profile file.")
        require(
            re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device),
            f"reference.device must be auto, cpu, cuda or cuda:N, not {self.device!r}.",
        )


@dataclass
class Diagnose:
    sequences: int = hashed(
        8, "Held-out sequences on which the loss is read. At least 2.", ge=2, le=MAX_SEQUENCES
    )
    length: int = hashed(
        128,
        "Tokens in each sequence, or the model's context if that is shorter.",
        ge=4,
        le=MAX_SEQUENCE,
    )
    fractions: list[float] = hashed(
        [0.05, 0.1, 0.2, 0.35, 0.5],
        "The perturbations, as rising shares of a projection's rank to remove.",
    )
    linear_up_to: float = hashed(
        0.2, "The sensitivity λ is fitted to the fractions up to this one.", ge=0, le=1
    )
    sets: int = hashed(
        24,
        "Sets of layers that are perturbed together, to test whether their losses add.",
        ge=0,
        le=10**5,
    )
    set_size: int = hashed(4, "A set holds from 2 to this many layers.", ge=2)
    seed: int = hashed(0, "Chooses the sequences and the sets.", ge=0)

    def __post_init__(self) -> None:
        check_bounds(self, "diagnose")
        require(
            all(isinstance(each, int | float) and 0 < each <= 1 for each in self.fractions)
            and all(low < high for low, high in pairwise(self.fractions)),
            f"diagnose.fractions must rise, from above 0 to at most 1, unlike {self.fractions}.",
        )
        require(
            self.fitted >= 2,
            f"The fit needs two of diagnose.fractions={self.fractions} at or below "
            f"diagnose.linear_up_to={self.linear_up_to}. Add small fractions, or raise that limit.",
        )

    @property
    def fitted(self) -> int:
        """How many of the fractions lie in the linear range. Sets use the last of them."""
        return sum(fraction <= self.linear_up_to for fraction in self.fractions)


# Held-out error is inflated by at least 1 + w/(n - w) on n tokens, which flattens the curve.
# Real text does worse, so this minimum leaves a bias: in layers 1 to 4 of SmolLM2-135M, on Python's
# documentation, 60 tokens a neuron raise a by 0.02 to 0.025.
MIN_TOKENS_PER_NEURON = 20
MIN_WIDTHS = 3  # any two points lie on a power law

_RULES = "uniform cosine topo_hyper topo_hyper_reversed gromov_sphere dimension_only calibrated"


@dataclass
class Calibrate:
    widths: list[float] = hashed(
        [1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2],
        "The widths at which each FFN is refitted, as shares of its own.",
    )
    spliced: list[float] = hashed(
        [1 / 8, 1 / 2],
        "Those of these widths at which the model's loss is read too, for the sensitivity λ.",
    )
    tokens_per_neuron: int = hashed(
        MIN_TOKENS_PER_NEURON,
        "Tokens that a refit sees, for each neuron of the widest one. The default is the least.",
        ge=MIN_TOKENS_PER_NEURON,
        le=MAX_SEQUENCES,
    )
    # Repeatability takes two halves, each with a spread.
    sequences: int = hashed(
        16, "Sequences on which the refits are scored. At least 4.", ge=4, le=MAX_SEQUENCES
    )
    length: int = hashed(
        128,
        "Tokens in each sequence, or the model's context if that is shorter.",
        ge=8,
        le=MAX_SEQUENCE,
    )
    seed: int = hashed(0, "Chooses the documents to fit on and to score on, and their order.", ge=0)
    # The check has a fingerprint of its own, which holds these three in a resolved form.
    rules: list[str] = unhashed(
        _RULES.split(),
        "Options of allocation= to try on the reference without training. [] turns that off.",
    )
    budget: float = unhashed(
        0.25, "The share of the reference's FFN neurons that those rules keep.", gt=0, lt=1
    )
    check_sequences: int = unhashed(
        32, "Sequences on which those rules are scored.", ge=2, le=MAX_SEQUENCES
    )

    def __post_init__(self) -> None:
        check_bounds(self, "calibrate")
        require(
            len(self.widths) >= MIN_WIDTHS
            and all(isinstance(share, int | float) for share in self.widths)
            and all(low < high for low, high in pairwise([0, *self.widths, 1])),
            f"calibrate.widths must be {MIN_WIDTHS} or more rising shares between 0 and 1, "
            f"unlike {self.widths}.",
        )
        require(
            self.spliced and self.spliced == [each for each in self.widths if each in self.spliced],
            f"calibrate.spliced must be one or more of calibrate.widths={self.widths}, in that "
            f"order, unlike {self.spliced}.",
        )
        require(
            all(isinstance(name, str) for name in self.rules),
            "calibrate.rules must be a flat list of names, such as [cosine,topo_hyper].",
        )
