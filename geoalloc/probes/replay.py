"""Held-out loss, again and again, without recomputing the layers that did not change."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from geoalloc.probes.capture import observing
from geoalloc.probes.sites import ffn_sites
from geoalloc.system.errors import require

BATCH_TOKENS = 512  # logits exist for this many tokens at once, or for one longer sequence

_NARROW = (torch.bfloat16, torch.float16)


class _Float32(TorchFunctionMode):
    """Widen each 16-bit tensor as it is used, so that only one weight at a time is held twice.

    In bfloat16 any perturbation redraws the rounding of all that follows it, and that noise is
    as large as the loss rises that we look for.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in _NARROW else tensor


class _Reached(Exception):
    """Ends a forward pass at the block whose output was wanted."""


class Replay:
    """A model on fixed sequences. It holds one block's output, so rising order is fastest."""

    def __init__(self, model: Any, sequences: np.ndarray) -> None:
        self._model = model
        self._blocks = [site.block for site in ffn_sites(model)]
        self._narrow = any(weight.dtype in _NARROW for weight in model.parameters())
        rows = max(1, BATCH_TOKENS // sequences.shape[1])
        self._batches = torch.as_tensor(sequences, device=model.device).split(rows)
        self._rewind()

    def _rewind(self) -> None:
        self._skipped = 0
        self._outputs: list[Any] = [None] * len(self._batches)  # of the last skipped block

    def skip_to(self, layer: int) -> None:
        """From now on take the blocks before `layer`, counted from 0, as they are at this call."""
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

    def _logits(self, ids: torch.Tensor, output: Any) -> torch.Tensor:
        # The model's own forward, for its masks, positions, and scaling or capping of logits.
        replayed = _copied(output, ids.device)
        with observing(self._model), ExitStack() as stack:
            stack.enter_context(_returning(self._blocks[: self._skipped], replayed))
            if self._narrow:
                stack.enter_context(_Float32())
            return self._model(input_ids=ids[:, :-1], use_cache=False).logits


@contextmanager
def _returning(blocks: Sequence[nn.Module], output: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(patch.object(block, "forward", lambda *args, **kwargs: output))
        yield


def _copied(output: Any, device: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), output)


def _mean_loss(logits: torch.Tensor, ids: torch.Tensor) -> float:
    return float(nn.functional.cross_entropy(logits, ids[1:], reduction="none").double().mean())
