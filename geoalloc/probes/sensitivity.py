"""How the held-out loss rises when FFNs are perturbed through hooks.

`Replay` computes the loss again and again, without the layers that did not change. `RankRemoval`
is the perturbation of `diagnose`: it drops the weakest singular values of output projections.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from geoalloc.errors import require
from geoalloc.probes.anatomy import has_experts
from geoalloc.probes.running import observing
from geoalloc.probes.sites import Site, ffn_sites, looks_ahead, trial_ids

BATCH_TOKENS = 512  # logits exist for this many tokens at once, or for one longer sequence

_NARROW = (torch.bfloat16, torch.float16)


class _Float32(TorchFunctionMode):
    """Widen each 16-bit tensor as it is used, so that only one weight at a time is held twice.

    In bfloat16 any perturbation redraws the rounding of all that follows it, and that noise is
    as large as the loss rises that we look for.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_aggregate((args, kwargs or {}), _widened)
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.dtype in _NARROW else value


class _Reached(Exception):
    """Ends a forward pass at the block whose output was wanted."""


class Replay:
    """A model's loss on fixed sequences, starting from a cached block's output.

    One block's output is cached at a time, so visiting the layers in rising order is fastest.
    """

    def __init__(self, model: Any, sequences: np.ndarray, sites: Sequence[Site] = ()) -> None:
        self._model = model
        self._blocks = [site.block for site in sites or ffn_sites(model)]
        self._narrow = any(weight.dtype in _NARROW for weight in model.parameters())
        rows = max(1, BATCH_TOKENS // sequences.shape[1])
        self._batches = torch.as_tensor(sequences, device=model.device).split(rows)
        self._rewind()

    def _rewind(self) -> None:
        self._skipped = 0
        self._outputs: list[Any] = [None] * len(self._batches)  # of the last skipped block

    def skip_to(self, layer: int) -> None:
        """Cache the input of `layer`, counted from 0. Later passes skip the blocks before it."""
        if layer < self._skipped:
            self._rewind()
        if layer == self._skipped:
            return
        outputs = []

        def keep(module: nn.Module, args: Any, output: Any) -> None:
            outputs.append(_copied(output, "cpu"))
            raise _Reached

        with self._blocks[layer - 1].register_forward_hook(keep):
            for ids, output in zip(self._batches, self._outputs, strict=True):
                with suppress(_Reached):
                    self._logits(ids, output)
        self._skipped, self._outputs = layer, outputs

    def losses(self) -> np.ndarray:
        """Each sequence's mean next-token cross-entropy, in nats."""
        losses = np.array(
            [
                loss
                for ids, output in zip(self._batches, self._outputs, strict=True)
                for loss in map(_mean_loss, self._logits(ids, output), ids)
            ]
        )
        require(np.isfinite(losses).all(), "The loss is NaN or infinite. Check the weights.")
        return losses

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The context of every pass: `observing`, and in float32."""
        with observing(self._model), _Float32() if self._narrow else nullcontext():
            yield

    def _logits(self, ids: torch.Tensor, output: Any) -> torch.Tensor:
        # The model's own forward, for its masks, positions, and scaling or capping of logits.
        replayed = _copied(output, ids.device)
        with self.computing(), ExitStack() as stack:
            for block in self._blocks[: self._skipped]:
                if "forward" in vars(block):  # as accelerate's hooks leave it
                    stack.callback(setattr, block, "forward", block.forward)
                else:
                    stack.callback(vars(block).pop, "forward", None)
                block.forward = lambda *args, **kwargs: replayed
            return self._model(input_ids=ids[:, :-1], use_cache=False).logits


def perturbable_sites(model: Any, verb: str) -> list[Site]:
    """The model's layers. Stops unless it is causal, and each FFN ends in its own linear map."""
    sites, cannot = ffn_sites(model), f"Cannot {verb} {type(model).__name__}:"
    for site in sites:
        require(
            not has_experts([*site.ffn]),
            f"{cannot} the FFN of block {site.number} is a mixture of experts. It has no one "
            "output projection, and so no one rank or width to reduce. `measure` can read it.",
        )
        require(
            isinstance(site.projection, nn.Linear | Conv1D),
            f"{cannot} the FFN of block {site.number} does not end in one plain linear map, "
            "whose rank or width could be reduced. `measure` can read it.",
        )
    require(
        len({site.projection for site in sites}) == len(sites),
        f"{cannot} its blocks share an FFN, so no layer can be changed alone.",
    )
    require(
        not looks_ahead(model, sites[-1], trial_ids(model)),
        f"{cannot} its tokens see those after them, so a next-token loss has no meaning.",
    )
    return sites


def replays_exactly(model: Any, sites: Sequence[Site]) -> bool:
    """Whether skipping blocks keeps the loss. It does not if blocks share keys and values."""
    replay = Replay(model, trial_ids(model)[None], sites)
    whole = replay.losses()
    try:
        for layer in range(1, len(sites)):
            replay.skip_to(layer)
            if not np.allclose(replay.losses(), whole, rtol=0, atol=1e-6):
                return False
    except Exception:  # a later block misses what a skipped one would have left for it
        return False
    return True


def _copied(output: Any, device: Any) -> Any:
    def copy(value: Any) -> Any:
        return value.to(device, copy=True) if torch.is_tensor(value) else value

    return map_aggregate(output, copy)


def _mean_loss(logits: torch.Tensor, ids: torch.Tensor) -> float:
    return float(nn.functional.cross_entropy(logits, ids[1:], reduction="none").double().mean())


class RankRemoval:
    """Truncates the SVD of output projections, without writing to any weight.

    With U the left singular vectors to be dropped, the truncated map is W x - U Uᵀ W x. A hook
    takes that second term from the projection's output.
    """

    def __init__(self, model: Any, sequences: np.ndarray) -> None:
        self.sites = perturbable_sites(model, "diagnose")
        self._replay = Replay(model, sequences, self.sites)
        self._directions: dict[int, torch.Tensor] = {}
        self.ranks = [min(site.weight.shape) for site in self.sites]
        self.baseline = self._replay.losses()
        self._skips = replays_exactly(model, self.sites)

    def removed(self, layer: int, fraction: float) -> int:
        """How many singular values make up that fraction: the nearest count, and at least one."""
        return max(1, round(fraction * self.ranks[layer]))

    def rises(self, layers: Sequence[int], fraction: float) -> np.ndarray:
        """Each sequence's rise in loss when all of `layers`, counted from 0, lose `fraction`."""
        self._replay.skip_to(min(layers) if self._skips else 0)
        with ExitStack() as hooks:
            for layer in layers:
                site = self.sites[layer]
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
