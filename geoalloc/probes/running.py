"""Run the user's model on token ids, and leave its state as it was."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from geoalloc.errors import UserError, require

Forward = Callable[[torch.Tensor], Any]  # of token ids with shape (1, tokens)

# What changes in a forward pass is a counter or a running mean. A larger buffer is a mask or a
# packed weight, and a copy of each could double the memory.
_LARGEST_COPIED = 2**20
# The members of a longer list or dict are data, and are not searched.
_LONGEST_SEARCHED = 1024


def is_transformers(model: Any) -> bool:
    from transformers import PreTrainedModel

    return isinstance(model, PreTrainedModel)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def dtype_of(model: nn.Module) -> str:
    dtype = next(each.dtype for each in model.parameters() if each.is_floating_point())
    return str(dtype).removeprefix("torch.")


def run(model: Any, ids: np.ndarray, forward: Forward | None = None) -> None:
    """One forward pass over one sequence, for hooks to watch. A stock model skips its head."""
    batch, name = torch.tensor(ids, device=device_of(model))[None], type(model).__name__
    stock = is_transformers(model) and forward is None
    with observing(model), ExitStack() as hooks:
        for module in () if stock else model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_pre_hook(_require_in_range))
        try:
            if stock:
                model.base_model(input_ids=batch, use_cache=False)
            else:
                (forward or model)(batch)
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            advice = " Pass forward=, a function that runs it on such ids, or a shorter length=."
            raise UserError(
                f"{name} failed on token ids of shape {tuple(batch.shape)}, with "
                f"{type(error).__name__}: {str(error).rstrip('.')}.{'' if stock else advice}"
            ) from error


def _require_in_range(embedding: Any, args: tuple) -> None:
    """Stop before an index out of range, which on a GPU would end the user's whole process."""
    if args and not args[0].is_floating_point() and args[0].numel():
        largest, rows = int(args[0].max()), embedding.num_embeddings
        require(
            largest < rows,
            f"An embedding of {rows} rows was asked for row {largest}. Use the model's own "
            "tokenizer, and a length= within its context.",
        )


@contextmanager
def observing(model: nn.Module) -> Iterator[None]:
    """A context without dropout, gradients, autocast or compilation, that restores all state."""
    with (
        ExitStack() as undo,
        untouched(model),
        torch.no_grad(),
        torch.autocast(device_of(model).type, enabled=False),
        torch.compiler.set_stance("force_eager"),
    ):
        # Not eval(): some modules override it to merge weights, which does not undo bit for bit.
        for module in model.modules():
            undo.callback(vars(module).__setitem__, "training", module.training)
            module.training = False
        yield


@contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    """On exit, restore the generators of Python, NumPy and torch."""
    with ExitStack() as undo, torch.random.fork_rng([device] if device.type == "cuda" else []):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        yield


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """On exit, put back the random state, each module's attributes and buffers, and outside state.

    RWKV rescales its own weights in eval mode, and notes that in an attribute so as to undo it. So
    a model that has written to its weights keeps its attributes.
    """
    writes = _writes(model)
    owners = [vars(module) for module in model.modules()]
    outside = OutsideState(model.modules())
    values = [*chain.from_iterable(owner.values() for owner in owners), *outside.values]
    containers = [
        (each, dict(each) if isinstance(each, dict) else list(each))
        for each in owners + values
        if isinstance(each, dict | list)
    ]
    tensors = [
        (each, each.detach().clone())
        for each in chain(values, model.buffers())
        if torch.is_tensor(each) and _worth_copying(each)
    ]
    try:
        with same_random_state(device_of(model)):
            yield
    finally:
        if writes == _writes(model):
            outside.rebind()
            for container, before in containers:
                _refill(container, before)
        for tensor, content in tensors:
            if not torch.equal(tensor, content):
                tensor.data.copy_(content)


def _writes(model: nn.Module) -> list[int]:
    """For each weight, torch's count of the writes to it."""
    return [weight._version for weight in model.parameters() if not weight.is_inference()]


def _worth_copying(tensor: torch.Tensor) -> bool:
    plain = tensor.layout == torch.strided and not tensor.is_meta
    return plain and not isinstance(tensor, nn.Parameter) and tensor.numel() <= _LARGEST_COPIED


def _refill(container: Any, before: Any) -> None:
    """Restore a list or dict in place, but only if it changed, since torch.compile watches it."""

    def members(each: Any) -> list[int]:
        return [*map(id, chain(each, each.values()) if isinstance(each, dict) else each)]

    if members(container) != members(before):
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(before)


class OutsideState:
    """The globals, class attributes and closures that the user's `forward` methods reach by name.

    Mixtures of experts built on nanoGPT keep their auxiliary losses in a global list, so a trial
    pass would leave a NaN in the next training step. Only what `forward` names is held, since
    another thread, such as a data loader's, may be changing the rest.
    """

    def __init__(self, modules: Iterable[Any]) -> None:
        self._names = {"forward", "__call__"}
        self._owners: list[Any] = []  # objects, classes, Python modules, and dicts of globals
        self._seen: dict[int, Any] = {}
        for module in modules:
            self._visit(module)
        self._bound: list[tuple[Any, str, Any]] = []
        known = 0
        while known < len(self._seen):  # each function that is found may name more
            known = len(self._seen)
            self._bound = [
                (owner, name, _namespace(owner)[name])
                for owner in self._owners
                for name in self._names & _namespace(owner).keys()
            ]
            for _, _, value in self._bound:
                self._visit(value)

    @property
    def values(self) -> list[Any]:
        return [*self._seen.values()]

    def rebind(self) -> None:
        """Give each name the value that it had."""
        for owner, name, value in self._bound:
            if _namespace(owner).get(name) is value:
                continue
            if isinstance(owner, type):
                setattr(owner, name, value)
            else:
                _namespace(owner)[name] = value

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for each in self._held_by(value):
            self._visit(each)

    def _held_by(self, value: Any) -> Iterator[Any]:
        """The objects that `value` refers to. Notes it as an owner if it is a user's namespace."""
        if isinstance(value, dict | list | tuple):
            if len(value) <= _LONGEST_SEARCHED:
                yield from [*(value.values() if isinstance(value, dict) else value)]
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, classmethod | staticmethod):
            yield value.__func__
        elif isinstance(value, FunctionType):
            yield getattr(value, "__wrapped__", None)
            if _is_users(value.__globals__.get("__name__")):
                self._names.update(_names_in(value.__code__))
                if not any(owner is value.__globals__ for owner in self._owners):
                    self._owners.append(value.__globals__)
                for cell in value.__closure__ or ():
                    with suppress(ValueError):  # it is still empty
                        yield cell.cell_contents
        elif isinstance(value, ModuleType):
            if _is_users(value.__name__):
                self._owners.append(value)
        elif isinstance(value, type):
            if _is_users(value.__module__):
                self._owners.append(value)
                yield from value.__bases__
        elif isinstance(value, SimpleNamespace) or _is_users(type(value).__module__):
            if hasattr(value, "__dict__"):
                self._owners.append(value)
            yield type(value)


def _namespace(owner: Any) -> Any:
    return owner if isinstance(owner, dict) else vars(owner)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_users(module: str | None) -> bool:
    """Whether it is neither Python's, nor geoalloc's, nor an installed library's."""
    package = str(module).partition(".")[0]
    if package in ("geoalloc", "torch", "transformers") or package in sys.stdlib_module_names:
        return False
    return "-packages" not in str(getattr(sys.modules.get(str(module)), "__file__", ""))
