"""Trials: record a module's call, and run it again with some outputs or weights changed."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from geoalloc.errors import require
from geoalloc.probes.running import untouched

Change = Callable[[torch.Tensor], torch.Tensor]  # of the first tensor that a module returns


@dataclass(frozen=True)
class Call:
    """A module, with the arguments that it was called with."""

    module: nn.Module
    args: tuple
    kwargs: dict[str, Any]

    @property
    def inputs(self) -> list[torch.Tensor]:
        return floats((self.args, self.kwargs))

    def copied(self) -> "Call":
        """With copies of the arguments, since a block may write to its input or to a cache."""
        return Call(self.module, *tree_map(_copy, (self.args, self.kwargs)))

    def again(
        self, changes: Mapping[nn.Module, Change] = {}, zeroed: Iterable[str] = ()
    ) -> list[torch.Tensor]:
        """Repeat the call, and return its float tensors. The module's state is left as it was.

        `changes` replace the outputs of submodules, and the parameters named in `zeroed` are 0.
        """
        call = self.copied()
        zeros = {name: torch.zeros_like(self.module.get_parameter(name)) for name in zeroed}
        with untouched(self.module), ExitStack() as hooks:
            for module, change in changes.items():
                hooks.enter_context(module.register_forward_hook(partial(_changed, change)))
            if zeros:
                return floats(
                    torch.func.functional_call(self.module, zeros, call.args, call.kwargs)
                )
            return floats(self.module(*call.args, **call.kwargs))


def _copy(value: Any) -> Any:
    if isinstance(value, nn.Module | nn.Parameter):
        return value
    return value.clone() if torch.is_tensor(value) else copy.deepcopy(value)


def _changed(change: Change, module: nn.Module, args: tuple, output: Any) -> Any:
    leaves, structure = tree_flatten(output)
    first = next(index for index, leaf in enumerate(leaves) if _is_float(leaf))
    leaves[first] = change(leaves[first])
    return tree_unflatten(leaves, structure)


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def floats(value: Any) -> list[torch.Tensor]:
    """The floating-point tensors in a nest of tuples, lists and mappings."""
    return [leaf for leaf in tree_leaves(value) if _is_float(leaf)]


def silent(modules: Iterable[nn.Module]) -> dict[nn.Module, Change]:
    """The changes that set these modules' outputs to zero."""
    return dict.fromkeys(modules, torch.zeros_like)


def all_nan(states: torch.Tensor) -> torch.Tensor:
    return torch.full_like(states, torch.nan)


def first_token_nan(states: torch.Tensor) -> torch.Tensor:
    """A copy in which the first token's state is NaN."""
    traced = states.clone()
    if traced.ndim > 1 and traced.numel():
        traced[(0,) * (traced.ndim - 1)] = torch.nan
    return traced


@contextmanager
def recording(modules: Iterable[nn.Module]) -> Iterator[list[Call]]:
    """Yields a list that collects a copy of each call of `modules`, in order."""
    calls: list[Call] = []

    def record(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        calls.append(Call(module, args, kwargs).copied())

    with ExitStack() as hooks:
        for module in modules:
            hook = module.register_forward_pre_hook(record, with_kwargs=True, prepend=True)
            hooks.enter_context(hook)
        yield calls


@contextmanager
def intercepting(
    block: nn.Module,
    before: Callable[[Call], None],
    after: Callable[[list[torch.Tensor]], None] = lambda outputs: None,
) -> Iterator[None]:
    """Pass each call of `block` to `before`, and its output tensors to `after`.

    `before` may run the block again. Those trials are passed to neither.
    """
    in_trial = False

    def enter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        nonlocal in_trial
        if not in_trial:
            in_trial = True
            try:
                before(Call(module, args, kwargs))
            finally:
                in_trial = False

    def leave(module: nn.Module, args: tuple, output: Any) -> None:
        if not in_trial:
            after([each.clone() for each in floats(output)])

    with (
        block.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
        block.register_forward_hook(leave),
    ):
        yield


def by_token(states: torch.Tensor, tokens: int) -> torch.Tensor | None:
    """One sequence's states as (tokens, features), with several streams side by side.

    The batch may come first, second or not at all. None if no axis runs over the tokens.
    """
    if tokens not in states.shape[:-1]:
        return None
    return states.movedim(states.shape.index(tokens), 0).flatten(1)


def total(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their sum in float32, or the one tensor as it is."""
    return tensors[0] if len(tensors) == 1 else sum(tensors[1:], tensors[0].float())


def same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors agree in every coordinate, to the rounding of their dtype."""
    if first.shape != second.shape:
        return False
    eps = 4 * max(torch.finfo(each.dtype).eps for each in (first, second))
    typical = float(first.abs().nanmedian()) if first.numel() else 0.0
    return torch.allclose(first.float(), second.float(), rtol=eps, atol=eps * typical)


def require_finite(where: str, tensors: Sequence[torch.Tensor]) -> None:
    require(
        all(states.isfinite().all() for states in tensors),
        f"{where} has NaN or infinite states. Check the weights, or use a wider dtype.",
    )
