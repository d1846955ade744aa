"""`diagnose.*`: the perturbation diagnostics."""

from dataclasses import dataclass
from itertools import pairwise

from geoalloc.config.fields import MAX_SEQUENCE, MAX_SEQUENCES, at_least, at_most, between, hashed
from geoalloc.system.errors import require


@dataclass
class Diagnose:
    sequences: int = hashed(8, "Held-out sequences on which the loss is read. At least 2.")
    length: int = hashed(128, "Tokens in each sequence, or the model's context if that is shorter.")
    fractions: list[float] = hashed(
        [0.05, 0.1, 0.2, 0.35, 0.5],
        "The perturbations, as rising shares of a projection's rank to remove.",
    )
    linear_up_to: float = hashed(
        0.2, "The sensitivity λ is fitted to the fractions up to this one."
    )
    sets: int = hashed(
        24, "Sets of layers that are perturbed together, to test whether their losses add."
    )
    set_size: int = hashed(4, "A set holds from 2 to this many layers.")
    seed: int = hashed(0, "Chooses the sequences and the sets.")

    def __post_init__(self) -> None:
        at_least("diagnose.sequences", self.sequences, 2)
        at_least("diagnose.length", self.length, 4)
        at_most("diagnose.sequences", self.sequences, MAX_SEQUENCES)
        at_most("diagnose.length", self.length, MAX_SEQUENCE)
        require(
            all(isinstance(each, int | float) and 0 < each <= 1 for each in self.fractions)
            and all(low < high for low, high in pairwise(self.fractions)),
            f"diagnose.fractions must rise, from above 0 to at most 1, unlike {self.fractions}.",
        )
        between("diagnose.linear_up_to", self.linear_up_to, 0, 1)
        require(
            self.fitted >= 2,
            f"The fit needs two of diagnose.fractions={self.fractions} at or below "
            f"diagnose.linear_up_to={self.linear_up_to}. Add small fractions, or raise that limit.",
        )
        at_least("diagnose.sets", self.sets, 0)
        at_most("diagnose.sets", self.sets, 10**5)
        at_least("diagnose.set_size", self.set_size, 2)
        at_least("diagnose.seed", self.seed, 0)

    @property
    def fitted(self) -> int:
        """How many of the fractions lie in the linear range. Sets use the last of them."""
        return sum(fraction <= self.linear_up_to for fraction in self.fractions)
