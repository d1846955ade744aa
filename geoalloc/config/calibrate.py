"""`calibrate.*`: the error-width curves, and the check of schedules without training."""

from dataclasses import dataclass
from itertools import pairwise

from geoalloc.config.fields import MAX_SEQUENCE, MAX_SEQUENCES, at_least, at_most, hashed, unhashed
from geoalloc.system.errors import require

# Held-out error is inflated by at least 1 + w/(n - w) on n tokens, which flattens the curve.
# Real text does worse, so this minimum leaves a bias in a: docs/calibration.md gives its size.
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
    )
    sequences: int = hashed(16, "Sequences on which the refits are scored. At least 4.")
    length: int = hashed(128, "Tokens in each sequence, or the model's context if that is shorter.")
    seed: int = hashed(0, "Chooses the documents to fit on and to score on, and their order.")
    # The check has a fingerprint of its own, which holds these three in a resolved form.
    rules: list[str] = unhashed(
        _RULES.split(),
        "Options of allocation= to try on the reference without training. [] turns that off.",
    )
    budget: float = unhashed(
        0.25, "The share of the reference's FFN neurons that those rules keep."
    )
    check_sequences: int = unhashed(32, "Sequences on which those rules are scored.")

    def __post_init__(self) -> None:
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
        at_least("calibrate.tokens_per_neuron", self.tokens_per_neuron, MIN_TOKENS_PER_NEURON)
        at_least("calibrate.sequences", self.sequences, 4)  # two halves, each with a spread
        at_least("calibrate.length", self.length, 8)
        at_least("calibrate.seed", self.seed, 0)
        require(
            all(isinstance(name, str) for name in self.rules),
            "calibrate.rules must be a flat list of names, such as [cosine,topo_hyper].",
        )
        require(
            0 < self.budget < 1, f"calibrate.budget must lie between 0 and 1, not {self.budget}."
        )
        at_least("calibrate.check_sequences", self.check_sequences, 2)
        for key in ("tokens_per_neuron", "sequences", "check_sequences"):
            at_most(f"calibrate.{key}", getattr(self, key), MAX_SEQUENCES)
        at_most("calibrate.length", self.length, MAX_SEQUENCE)
