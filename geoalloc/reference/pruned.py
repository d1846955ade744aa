"""A pruned model: its FFNs differ in width, which a stock config cannot say."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from geoalloc.reference.stored_tensors import StoredTensor, is_idle, layer_of, stored_as

_FFN = re.compile(r"\.\d+\.(mlp|ffn|feed_forward|fc1|fc2)\.")


def pruned_tensors(
    model: Any,
    tensors: list[StoredTensor],
    names: Iterable[str] | None = None,
    *,
    evenly: bool = False,
) -> dict[str, StoredTensor]:
    """Those of `names` (by default of all) that are stored for an FFN of another width.

    Empty unless each FFN has one width and the FFNs differ, or `evenly` lets them be alike.
    Anything else is a wrong config or a damaged file.
    """
    found, shares = {}, defaultdict(set)
    hidden = getattr(model.config.get_text_config(), "hidden_size", None)
    wanted = None if names is None else set(names)
    for name, parameter in model.named_parameters():
        if not _FFN.search(name) or is_idle(name):
            continue
        stored = stored_as(name, tensors) if wanted is None or name in wanted else None
        shape = stored.shape if stored else tuple(parameter.shape)
        if len(shape) != parameter.ndim:
            return {}
        pairs = zip(shape, parameter.shape, strict=True)
        changes = [Fraction(real, built) for real, built in pairs if real != built]
        if len(changes) > 1:
            return {}
        if stored and changes:
            found[name] = stored
        if changes or shape not in ((hidden,), (1,), ()):  # a last bias or a gain keeps its size
            shares[layer_of(name)].add(changes[0] if changes else 1)
    whole = all(len(share) == 1 for share in shares.values())
    return found if whole and (evenly or len(set().union(*shares.values())) > 1) else {}


def resize(model: Any, pruned: dict[str, StoredTensor]) -> None:
    """Put the stored tensors in the model's place. A weightless model takes only their shapes."""
    for name, stored in pruned.items():
        old = model.get_parameter(name)
        new = old.new_empty(stored.shape) if old.is_meta else stored.read().to(old.dtype)
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        setattr(module, attribute, torch.nn.Parameter(new))
        if isinstance(module, Conv1D):
            module.nx, module.nf = module.weight.shape
        elif isinstance(module, torch.nn.Linear):
            module.out_features, module.in_features = module.weight.shape
