"""The tensors in a checkpoint's files, and which of them a decoder may do without."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from geoalloc.errors import UserError, require
from geoalloc.reference.model_files import CONFIG, WEIGHTS
from geoalloc.store import read_object

# Masks and rotary tables that older versions saved, and that are now computed.
_OLD_BUFFER = re.compile(
    r"\.(attn|attention|crossattention)\.(bias|masked_bias|causal_mask)$"
    r"|(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|_extra_state)$"
)
# Parts that text never passes through on its way to the next token's logits: the towers of other
# media, heads for other tasks, and heads that predict further tokens.
_SIDE_PART = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_\w+|embed_(vision|audio)|multi_?modal_projector|mm_projector"
    r"|image_newline|vqmodel|mtp\w*|medusa_head)(\.|$)"
    r"|^(base_model\.model\.)?(score|classifier|qa_outputs|pooler|regression_layer"
    r"|(v|value|reward|critic|score|classification|regression|multiple_choice)_head)\."
)


class Misfit(UserError):
    """Loading would drop or invent weights that the model's states depend on."""


def weight_choices(folder: Path) -> tuple[str, ...]:
    """The files that transformers would look for, in its order. A config may name its own."""
    named = read_object(folder / CONFIG).get("transformers_weights")
    require(
        named is None or re.fullmatch(r"[^/]+\.safetensors(\.index\.json)?", str(named)),
        f"transformers_weights in {folder / CONFIG} is {named!r}. It must name a safetensors file "
        "or index that lies beside the config.",
    )
    return WEIGHTS if named is None else (named,)


def is_idle(name: str) -> bool:
    return bool(_OLD_BUFFER.search(name) or _SIDE_PART.search(name))


def layer_of(name: str) -> int | None:
    found = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(found[1]) if found else None


def some_of(names: Iterable[str]) -> str:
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
    """Of a safetensors file this reads only the header, and needs no torch."""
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
                found.append(
                    StoredTensor(name, (*view.get_shape(),), "F" in view.get_dtype(), file)
                )
    return found


def _unpickled(file: Path) -> dict[str, Any]:
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(str(file))


def stored_as(name: str, tensors: Iterable[StoredTensor]) -> StoredTensor | None:
    """The tensor that the model calls `name`. Loading may have changed what precedes its layer."""
    tail = re.sub(r"^.*?(?=\.\d+\.)", "", name)
    alike = [each for each in tensors if each.name.endswith(tail) and not is_idle(each.name)]
    alike = [each for each in alike if each.name == name] or alike
    return alike[0] if len(alike) == 1 else None
