"""A checkpoint's tensors, held against the model that loads them.

transformers drops the tensors that a model has no place for, and fills those that it lacks at
random. Either would measure another model than the one that was saved. Importing this module, and
reading the headers of safetensors files, needs no torch.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from geoalloc.errors import UserError

log = logging.getLogger(__name__)

# Masks and rotary tables that older versions saved, and that are now computed.
_OLD_BUFFER = re.compile(
    r"\.(attn|attention|crossattention)\.(bias|masked_bias|causal_mask)$"
    r"|(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|_extra_state)$"
)
# The towers of other media, heads for other tasks, and heads that predict further tokens.
_SIDE_PART = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_\w+|embed_(vision|audio)|multi_?modal_projector|mm_projector"
    r"|image_newline|vqmodel|mtp\w*|medusa_head)(\.|$)"
    r"|^(base_model\.model\.)?(score|classifier|qa_outputs|pooler|regression_layer"
    r"|(v|value|reward|critic|score|classification|regression|multiple_choice)_head)\."
)
_FFN = re.compile(r"\.\d+\.(mlp|ffn|feed_forward|fc1|fc2)\.")


class Misfit(UserError):
    """Loading would drop or invent weights that the model's states depend on."""


def is_idle(name: str) -> bool:
    """Whether a tensor of this name has no effect on the next token's logits."""
    return bool(_OLD_BUFFER.search(name) or _SIDE_PART.search(name))


def layer_of(name: str) -> int | None:
    found = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(found[1]) if found else None


def some_of(names: Iterable[str]) -> str:
    """The first three names and their count, for a message."""
    first, *others = ordered = sorted(names)
    return ", ".join(ordered[:3]) + f" ({len(ordered)} in all)" if others else first


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    floating: bool
    file: Path

    def read(self) -> Any:
        from safetensors import safe_open

        if self.file.suffix != ".safetensors":
            return _unpickled(self.file)[self.name]
        with safe_open(self.file, "pt") as opened:
            return opened.get_tensor(self.name)


def stored_tensors(files: Iterable[Path]) -> list[StoredTensor]:
    """Every tensor in these files. Of a safetensors file it reads only the header."""
    from safetensors import safe_open

    found = []
    for file in files:
        if file.suffix != ".safetensors":
            for name, value in _unpickled(file).items():
                found.append(StoredTensor(name, (*value.shape,), value.is_floating_point(), file))
            continue
        with safe_open(file, "numpy") as opened:
            for name in opened.keys():  # noqa: SIM118
                view = opened.get_slice(name)
                floating = "F" in view.get_dtype()
                found.append(StoredTensor(name, (*view.get_shape(),), floating, file))
    return found


def _unpickled(file: Path) -> dict[str, Any]:
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(str(file))


def _stored_as(name: str, tensors: Iterable[StoredTensor]) -> StoredTensor | None:
    """The tensor that the model calls `name`. Loading may have changed what precedes its layer."""
    tail = re.sub(r"^.*?(?=\.\d+\.)", "", name)
    alike = [each for each in tensors if each.name.endswith(tail) and not is_idle(each.name)]
    alike = [each for each in alike if each.name == name] or alike
    return alike[0] if len(alike) == 1 else None


def require_none_dropped(
    model: Any, unused: set[str], tensors: list[StoredTensor], label: str
) -> None:
    """Refuse a checkpoint if one of its `unused` tensors matters, or if it would be misread."""
    text = model.config.get_text_config()
    layers = getattr(text, "num_hidden_layers", 0)
    # The blocks that predict further tokens are numbered on from the decoder's.
    further = range(layers, layers + (getattr(text, "num_nextn_predict_layers", 0) or 0))

    def harmless(name: str) -> bool:
        if is_idle(name) or layer_of(name) in further:
            return True
        bias = _stored_as(name, tensors) if name.endswith(".bias") else None
        return bias is not None and not bias.read().any()

    if dropped := [name for name in unused if not harmless(name)]:
        raise Misfit(
            f"{label} holds tensors that {type(model).__name__} would leave unused, so another "
            f"model would be measured: {some_of(dropped)}. Correct its config.json (mlp_bias, for "
            "one), or save it as plain weights, merged and dequantised."
        )
    integers = [t.name for t in tensors if not t.floating and t.name.endswith(".weight")]
    if integers and getattr(model, "hf_quantizer", None) is None:
        raise Misfit(
            f"{label} holds weights as integers, and its config.json names no quantisation that "
            f"transformers knows: {some_of(integers)}. Save it dequantised."
        )
    if unused:
        log.info("Left out, since text does not pass through them: %s.", some_of(unused))


def require_none_invented(model: Any, random: set[str], label: str, *, needs_head: bool) -> None:
    """Refuse a model if one of the weights that were left `random` matters."""
    head = model.get_output_embeddings()
    in_head = tuple(f"{path}." for path, module in model.named_modules() if module is head)
    invented = sorted(name for name in random if not is_idle(name))
    if absent := [name for name in invented if not name.startswith(in_head)]:
        raise Misfit(
            f"The weights of {label} do not fit its config.json: {absent[0]} is missing "
            f"or has another shape ({len(absent)} in all). Save or download the model again."
        )
    if needs_head and invented:
        raise UserError(
            f"{label} has no output layer ({invented[0]} is missing or has another shape), so "
            "it has no loss. It can be measured, but not diagnosed or calibrated."
        )


def pruned_tensors(
    model: Any,
    tensors: list[StoredTensor],
    names: set[str] | None = None,
    *,
    evenly: bool = False,
) -> dict[str, StoredTensor]:
    """Those of `names` (by default of all) that are stored for an FFN of another width.

    A pruned model's FFNs differ in width, which a stock config cannot say. The result is empty
    unless each FFN has one width and the FFNs differ, or `evenly` lets them be alike. Anything
    else is a wrong config or a damaged file.
    """
    found, shares = {}, defaultdict(set)
    hidden = getattr(model.config.get_text_config(), "hidden_size", None)
    for name, parameter in model.named_parameters():
        if not _FFN.search(name) or is_idle(name):
            continue
        stored = _stored_as(name, tensors) if names is None or name in names else None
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
    one_each = all(len(share) == 1 for share in shares.values())
    return found if one_each and (evenly or len(set().union(*shares.values())) > 1) else {}


def resize(model: Any, pruned: dict[str, StoredTensor]) -> None:
    """Put the stored tensors in the model's place. A weightless model takes only their shapes."""
    import torch
    from transformers.pytorch_utils import Conv1D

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
