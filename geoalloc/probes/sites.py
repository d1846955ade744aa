"""Find a model's layers: its list of blocks, and the FFN in each."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from geoalloc.errors import require
from geoalloc.probes import anatomy
from geoalloc.probes.discovery import Examination, Found
from geoalloc.probes.layouts import Layout, known_layout
from geoalloc.probes.running import Forward, dtype_of, is_transformers, run
from geoalloc.probes.trials import Call, by_token, first_token_nan, intercepting, total

# A transformers model is examined on so many tokens: a count that no axis of streams has.
TRIAL_TOKENS = 11


@dataclass(frozen=True)
class Hints:
    """The user's `blocks=`, `ffn=` and `forward=`, which `measure_profile` describes."""

    blocks: str | Sequence[nn.Module] | None = None
    ffn: Sequence[str] = ()
    forward: Forward | None = None

    @classmethod
    def checked(cls, blocks: Any, ffn: Any, forward: Any) -> "Hints":
        names = ffn if isinstance(ffn, list | tuple) else [] if ffn is None else [ffn]
        require(
            all(isinstance(name, str) for name in names),
            'ffn= takes the name of the FFN within a block, such as "mlp", or a list of its parts.',
        )
        require(forward is None or callable(forward), "forward= must be a function of token ids.")
        require(
            blocks is None or isinstance(blocks, Iterable),
            'blocks= takes the name of a list of blocks, such as "transformer.h", or the blocks.',
        )
        listed = blocks is None or isinstance(blocks, str)
        return cls(blocks if listed else _members(blocks), names, forward)


def _members(blocks: Any) -> list[Any]:
    return [*(blocks._modules.values() if isinstance(blocks, nn.Module) else blocks)]


NO_HINTS = Hints()


@dataclass(frozen=True)
class Site(Found):
    """One layer: a block that has an FFN. H is its output, and Z is that with the FFN at zero."""

    block: nn.Module
    number: int  # of the block, from 1, among all the model's `blocks`
    blocks: int
    layout: Layout | None = None  # with one, H = Z + the output of `ffn[0]`

    @property
    def where(self) -> str:
        return _where(self.number, self.blocks)

    @property
    def linear(self) -> nn.Module:
        """The projection, for callers that have checked that there is one."""
        assert self.projection is not None
        return self.projection

    @property
    def weight(self) -> torch.Tensor:
        """A (hidden, width) view of the projection's weight. Writing to it changes the model."""
        return anatomy.weight_of(self.linear)

    def state(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The residual stream, from the tensors that the block returned."""
        return total([outputs[index] for index in self.stream])

    def input_state(self, call: Call, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The residual stream that entered the block: the inputs that match its stream outputs."""
        shape = outputs[self.stream[0]].shape
        alike = [index for index, each in enumerate(outputs) if each.shape == shape]
        given = [each for each in call.inputs if each.shape == shape]
        stream = [each for index, each in zip(alike, given, strict=False) if index in self.stream]
        require(stream, f"{self.where} has no input of its output's shape to compare it with.")
        return total(stream)


def _where(number: int, blocks: int) -> str:
    return f"Layer {number} of {blocks}"


def ffn_sites(model: Any, hints: Hints = NO_HINTS, ids: np.ndarray | None = None) -> list[Site]:
    """The layers, first to last, found by running the model.

    A model that is not from transformers may need a fixed length, so it runs on the given `ids`.
    """
    stock = is_transformers(model) and hints.forward is None
    if ids is None or stock:
        ids = trial_ids(model)
    if stock and hints.blocks is None and not hints.ffn and (known := known_layout(model, ids)):
        return _by_layout(*known)
    require(
        not anatomy.is_packed(model),
        f"Cannot read {type(model).__name__}: it has packed, quantised weights, and its blocks "
        "have no known layout. Load it in a floating-point dtype.",
    )
    blocks, ran = _blocks(model, hints, ids)
    sites = _by_behaviour(model, hints, blocks, ran, ids)
    if not stock and hints.forward is None:
        _require_causal(model, sites, ids)
    return sites


def trial_ids(model: Any) -> np.ndarray:
    """Token ids from the middle of the vocabulary, since special tokens lie at its ends."""
    rows = model.get_input_embeddings().weight.shape[0]
    return (rows // 3 + np.arange(TRIAL_TOKENS)) % rows


def modules_named(model: nn.Module, path: str) -> list[nn.Module]:
    """The module whose name is `path`, or else all whose names end with it."""
    named = {
        name.replace("_orig_mod.", ""): module
        for name, module in model.named_modules(remove_duplicate=False)
    }
    ends = (module for name, module in named.items() if name.endswith(f".{path}"))
    return [named[path]] if path in named else [*dict.fromkeys(ends)]


def _blocks(model: Any, hints: Hints, ids: np.ndarray) -> tuple[list[nn.Module], set[nn.Module]]:
    """The one list of blocks that text runs through, and those of them that it reaches."""
    name = type(model).__name__
    stacks = anatomy.stacks(model) if hints.blocks is None else {"": _given(model, hints.blocks)}
    calls: list[nn.Module] = []
    with ExitStack() as hooks:
        for block in {block for blocks in stacks.values() for block in blocks}:
            hooks.enter_context(block.register_forward_pre_hook(lambda own, _: calls.append(own)))
        run(model, ids, hints.forward)
    counts = Counter(calls)
    used = {path: blocks for path, blocks in stacks.items() if counts.keys() & set(blocks)}
    # A list of embeddings or of output heads is no rival to a list of blocks with FFNs.
    named = {path: each for path, each in used.items() if any(map(anatomy.named_as_ffn, each))}
    used = named or used
    advice = "" if is_transformers(model) else " Pass the modules that are its blocks as blocks=."
    require(used, f"Cannot read {name}: text runs through no list of blocks in it.{advice}")
    require(
        len(used) == 1,
        f"Cannot read {name}: text runs through {len(used)} lists of modules "
        f"({', '.join(used)}), so it has no one series of layers.{advice}",
    )
    (blocks,) = used.values()
    most = max(counts[block] for block in blocks)
    require(
        most == 1,
        f"Cannot read {name}: a block runs {most} times in one pass, so it has no one Z.",
    )
    ran = [block for block in calls if block in blocks]
    require(
        ran == [block for block in blocks if block in ran],
        f"Cannot read {name}: its blocks do not run in the order of their list.{advice}",
    )
    return blocks, set(ran)


def _given(model: nn.Module, blocks: str | Sequence[nn.Module]) -> list[nn.Module]:
    """The blocks that the user's `blocks=` names or holds."""
    given: Any = blocks
    if isinstance(blocks, str):
        found = modules_named(model, blocks)
        require(
            len(found) == 1,
            f"blocks={blocks!r} names {len(found)} modules of {type(model).__name__}. "
            f"Its lists of blocks are {[*anatomy.stacks(model)]}.",
        )
        given = found[0]
    members = _members(given)
    own = set(model.modules())
    require(
        members and all(isinstance(member, nn.Module) and member in own for member in members),
        f"blocks= must be the name of a list of blocks, or modules of {type(model).__name__}.",
    )
    return [anatomy.unwrapped(member) for member in members if anatomy.matrices(member)]


def _by_layout(layout: Layout, blocks: list[nn.Module]) -> list[Site]:
    return [
        Site(
            ffn=(block.get_submodule(layout.update),),
            projection=block.get_submodule(layout.projection),
            stream=(0,),
            block=block,
            number=number,
            blocks=len(blocks),
            layout=layout,
        )
        for number, block in enumerate(blocks, 1)
    ]


def _by_behaviour(
    model: Any, hints: Hints, blocks: list[nn.Module], ran: set[nn.Module], ids: np.ndarray
) -> list[Site]:
    """Examine each block that `ran`, as the model calls it, and keep those that have an FFN."""
    named = {block: _named_parts(block, hints.ffn) for block in blocks}
    for name in hints.ffn:
        require(
            any(_named_parts(block, [name]) for block in blocks),
            f"ffn={name!r} names no module of a block. The first block has "
            f"{[part for part, _ in blocks[0].named_children()]}.",
        )
    sites = []

    def examine(number: int, call: Call) -> None:
        block = call.module
        found = Examination(call, len(ids), _where(number, len(blocks))).ffn(named[block])
        if found:
            sites.append(Site(**vars(found), block=block, number=number, blocks=len(blocks)))

    with ExitStack() as hooks:
        for number, block in enumerate(blocks, 1):
            if block in ran:
                hooks.enter_context(intercepting(block, partial(examine, number)))
        run(model, ids, hints.forward)
    advice = "" if is_transformers(model) else " If they have one, name it with ffn=."
    require(
        sites,
        f"Cannot read {type(model).__name__}: its blocks have no FFN of their own, a part that "
        f"acts on each token alone. So they have no Z.{advice}",
    )
    return sites


def _named_parts(block: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    inside = dict(block.named_modules())
    found = [inside[name] for name in names if name and name in inside]
    parts = (each for part in found for each in (part if type(part) is nn.ModuleList else [part]))
    return [anatomy.unwrapped(part) for part in parts if anatomy.matrices(part)]


def _require_causal(model: Any, sites: list[Site], ids: np.ndarray) -> None:
    """Require `model(ids)` to read `ids` as one sequence, and causally, as training would."""
    name, first = type(model).__name__, sites[0].block

    def trace(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        call = Call(module, args, kwargs).copied()
        for states in call.inputs[:1]:
            states.copy_(first_token_nan(states))
        return call.args, call.kwargs

    with first.register_forward_pre_hook(trace, with_kwargs=True):
        reached = _last_states(model, sites[-1], ids).isnan().any(dim=1)
    require(
        reached[1:].any() or (len(sites) == 1 and sites[0].blocks > 1),
        f"Cannot read {name}: given ids of shape (1, tokens), no token affects another. If it "
        "takes (tokens, batch), pass forward=lambda ids: model(ids.T).",
    )
    require(
        not looks_ahead(model, sites[-1], ids),
        f"{name}, called on token ids alone, lets a token see those after it. If training gives it "
        "a causal mask, pass forward=, a function of the ids that does so too. If it has none, "
        "pass forward=model.",
    )


def looks_ahead(model: Any, last: Site, ids: np.ndarray) -> bool:
    """Whether the states of the first half of a sequence depend on its second half."""
    half = len(ids) // 2
    other = np.concatenate([ids[:half], ids[: len(ids) - half]])
    before, after = (_last_states(model, last, each)[:half] for each in (ids, other))
    # The median, since rounding alone can send a token to another expert.
    moved = ((after - before).float().norm(dim=1) / before.float().norm(dim=1)).nanmedian()
    return bool(moved > 8 * torch.finfo(getattr(torch, dtype_of(model))).eps)


def _last_states(model: Any, last: Site, ids: np.ndarray) -> torch.Tensor:
    """The residual stream after the layer `last`, as (tokens, features)."""
    seen: list[Any] = []
    with intercepting(last.block, lambda call: None, lambda out: seen.append(last.state(out))):
        run(model, ids)
    rows = by_token(seen[0], len(ids))
    assert rows is not None  # discovery refuses a stream of any other shape
    return rows
