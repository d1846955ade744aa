"""What a model's names and shapes say of its blocks and FFNs. Nothing here runs the model."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from geoalloc.errors import require

_FFN_NAME = re.compile(r"(\w+_)?(mlps?|ff|ffn|ffwd|feed_?forward|moe|experts?)(_block|_?\d+)?")
_FFN_CLASS = re.compile(r"(MLP|Mlp|FFN|FeedForward|Mo[eE](Block|Layer)?|Experts)$")
# An FFN that is no module of its own: the names of its first and last linear maps.
_INLINE_FFNS = (("fc1", "fc2"), ("linear1", "linear2"), ("intermediate.dense", "output.dense"))
_NOT_TEXT = re.compile("vision|visual|image|audio|vqmodel")


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers of `torch.compile` and of data parallelism."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def matrices(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's weights by name, without the vectors of norms, biases and gains."""
    named = module.named_parameters()
    return {name: weight for name, weight in named if sum(size > 1 for size in weight.shape) > 1}


def is_linear(module: nn.Module) -> bool:
    """Whether it holds a weight matrix itself, as `nn.Linear` and GPT-2's `Conv1D` do."""
    weight = getattr(module, "weight", None)
    is_matrix = isinstance(weight, torch.Tensor) and weight.ndim == 2
    return is_matrix and not isinstance(module, nn.Embedding)


def is_packed(model: nn.Module) -> bool:
    """Whether it is quantised: some weights are integers, or are not parameters at all."""
    return any(not weight.is_floating_point() for weight in matrices(model).values()) or any(
        min(getattr(each, "in_features", 0), getattr(each, "out_features", 0)) > 1
        and not matrices(each)
        for each in model.modules()
    )


def linears(module: nn.Module) -> list[nn.Module]:
    """The linear maps in a module. One with an adapter inside counts once."""
    if is_linear(module):
        return [module]
    return [linear for child in module.children() for linear in linears(child)]


def weight_of(linear: Any) -> torch.Tensor:
    """An (outputs, inputs) view of the weight, which GPT-2 stores the other way round."""
    return linear.weight.T if isinstance(linear, Conv1D) else linear.weight


def stacks(model: nn.Module, path: str = "") -> dict[str, list[nn.Module]]:
    """The outermost numbered lists of modules that could be blocks, by name."""
    children = model._modules  # named_children() would pass over a repeated block
    if all(name.isdigit() for name in children):
        members = [child for child in children.values() if child is not None]
        blocks = [unwrapped(member) for member in members if _could_be_block(member)]
        if blocks and not (len(blocks) == 1 and isinstance(blocks[0], nn.Sequential)):
            return {path: blocks}
    return {
        name: blocks
        for part, child in model.named_children()
        for name, blocks in stacks(child, f"{path}.{part}".lstrip(".")).items()
    }


def _could_be_block(module: nn.Module) -> bool:
    return len(matrices(module)) > 1 and not is_linear(module)


def parts(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The named submodules that have weight matrices. A list's members take the list's name."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield from ((name, member) for _, member in parts(child))
        elif isinstance(child, nn.ModuleDict):
            yield from parts(child)
        elif matrices(child):
            yield name, unwrapped(child)


def opened(block: nn.Module) -> nn.Module:
    """The block inside a wrapper, or `block` itself if it is no wrapper."""
    inside = [part for _, part in parts(block)]
    wraps = len(inside) == 1 and not named_as_ffn(block) and named_as_ffn(inside[0])
    return inside[0] if wraps else block


def named_as_ffn(block: nn.Module) -> list[nn.Module]:
    """The block's parts whose name or class is an FFN's, or that of an FFN's last linear map."""
    named = [
        part
        for name, part in parts(block)
        if not is_linear(part)
        and (_FFN_NAME.fullmatch(name) or _FFN_CLASS.search(type(part).__name__))
    ]
    inside = dict(block.named_modules())
    return named + [inside[last] for first, last in _INLINE_FFNS if {first, last} <= inside.keys()]


def has_experts(ffn: list[nn.Module]) -> bool:
    """Whether an FFN with these parts is a mixture of experts."""
    return len(ffn) > 1 or any(
        re.search("expert|router", name) or weight.squeeze().ndim > 2
        for name, weight in matrices(ffn[0]).items()
    )


def _text_stacks(model: nn.Module) -> dict[str, list[nn.Module]]:
    return {name: each for name, each in stacks(model).items() if not _NOT_TEXT.search(name)}


def text_blocks(model: Any) -> list[nn.Module]:
    """The blocks of a transformers model's text tower."""
    found = _text_stacks(model)
    require(found, f"{type(model).__name__} has no list of blocks, so it has no layers to read.")
    return max(found.values(), key=lambda blocks: sum(bool(named_as_ffn(b)) for b in blocks))


def built_widths(model: Any) -> list[int]:
    """The neurons in each FFN of a transformers model, which may be on the meta device.

    A block without an FFN has no entry. A model in which an FFN has no one width is refused.
    """
    name, hidden = type(model).__name__, model.config.get_text_config(decoder=True).hidden_size
    ffns = [ffn for block in text_blocks(model) if (ffn := named_as_ffn(opened(block)))]
    require(ffns, f"No block of {name} has a part that is named as an FFN.")
    rivals = [path for path, each in _text_stacks(model).items() if any(map(named_as_ffn, each))]
    require(len(rivals) < 2, f"{name} has several lists of blocks: {', '.join(rivals)}.")
    widths = []
    for ffn in ffns:
        require(
            not has_experts(ffn),
            f"{name} has a mixture of experts, or several FFNs in a block, so no one width.",
        )
        shapes = [weight_of(linear).shape for linear in linears(ffn[0])]
        read = {inputs for outputs, inputs in shapes if outputs == hidden}
        read = read - {hidden} or read
        require(len(read) == 1, f"The shapes of {name}'s FFNs do not show their width.")
        widths.append(read.pop())
    return widths
