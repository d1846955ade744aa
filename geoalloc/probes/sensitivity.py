"""The rise in held-out loss when FFNs lose the weakest part of their rank."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from geoalloc.probes.replay import Replay, perturbable_sites, replays_exactly


class RankRemoval:
    """Truncates the SVD of output projections, without writing to any weight.

    With U the left singular vectors to be dropped, the truncated map is W x - U Uᵀ W x. A hook
    takes that second term from the projection's output.
    """

    def __init__(self, model: Any, sequences: np.ndarray) -> None:
        self._sites = perturbable_sites(model, "diagnose")
        self._replay = Replay(model, sequences, self._sites)
        self._directions: dict[int, torch.Tensor] = {}
        self.ranks = [min(site.weight.shape) for site in self._sites]
        self.baseline = self._replay.losses()
        self._skips = replays_exactly(model, self._sites)

    def removed(self, layer: int, fraction: float) -> int:
        """How many singular values make up that fraction: the nearest count, and at least one."""
        return max(1, round(fraction * self.ranks[layer]))

    def rises(self, layers: Sequence[int], fraction: float) -> np.ndarray:
        """Each sequence's rise in loss when all of `layers`, counted from 0, lose `fraction`."""
        self._replay.skip_to(min(layers) if self._skips else 0)
        with ExitStack() as hooks:
            for layer in layers:
                site = self._sites[layer]
                if layer not in self._directions:
                    self._directions[layer] = weakest_first(site.weight).cpu()
                dropped = self._directions[layer][:, : self.removed(layer, fraction)]
                hook = partial(_project_out, dropped.to(site.weight.device))
                hooks.enter_context(site.linear.register_forward_hook(hook))
            return self._replay.losses() - self.baseline


def weakest_first(weight: torch.Tensor) -> torch.Tensor:
    """The left singular vectors of a (hidden, width) matrix as columns, by rising singular value.

    They are the eigenvectors of W Wᵀ, which is several times as fast as an SVD of W. In float64
    the squaring still resolves singular values down to float32's rounding.
    """
    wide = weight.detach().double()
    vectors = torch.linalg.eigh(wide @ wide.T).eigenvectors
    return vectors[:, -min(weight.shape) :].float()


def _project_out(
    dropped: torch.Tensor, projection: Any, args: Any, output: torch.Tensor
) -> torch.Tensor:
    linear = output if projection.bias is None else output - projection.bias
    return output - (linear @ dropped) @ dropped.T


def layer_sets(layers: int, count: int, largest: int, seed: int) -> list[list[int]]:
    """`count` different sets of 2 to `largest` layers, or all that there are, in rising order."""
    sizes = range(2, min(largest, layers) + 1)
    count = min(count, sum(math.comb(layers, size) for size in sizes))
    generator = np.random.default_rng(seed)
    sets: set[tuple[int, ...]] = set()
    while len(sets) < count:
        members = generator.choice(layers, generator.choice(sizes), replace=False)
        sets.add(tuple(sorted(members.tolist())))
    return [list(members) for members in sorted(sets)]
