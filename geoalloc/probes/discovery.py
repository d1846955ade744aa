"""Find a block's FFN by what its parts do. Names only say where to look first.

A NaN serves as a tracer. It passes through any weight, even a zero, so it shows exactly what
depends on what, with no tolerance to choose and in a model that has not been trained.

Z is what the block would output if its FFN returned zero. So in a parallel block it is the input
plus the attention's output, and a norm after the FFN applies to Z as to H. All the experts of a
mixture count as one FFN.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn

from geoalloc.errors import require
from geoalloc.probes import anatomy
from geoalloc.probes.trials import (
    Call,
    all_nan,
    by_token,
    first_token_nan,
    recording,
    require_finite,
    same,
    silent,
    total,
)

# A part that is named as an FFN may read this many tokens back, as RWKV's reads one.
_SHORT_REACH = 3


@dataclass(frozen=True)
class Found:
    """Where a block keeps its FFN, and which of its outputs are the residual stream."""

    ffn: tuple[nn.Module, ...]  # when all of these give zero, the FFN does
    projection: nn.Module | None  # its last linear map, if it has just one
    stream: tuple[int, ...]  # which of the block's output tensors add up to the residual stream


class Examination:
    """Trials of one block's `call`, on a sequence of `tokens`. `where` names it in errors."""

    def __init__(self, call: Call, tokens: int, where: str) -> None:
        self._call, self._tokens, self._where = call, tokens, where
        self._names = {module: name for name, module in call.module.named_modules()}
        weighted = [each for each in self._names if anatomy.matrices(each)]
        with recording(weighted[1:]) as self._calls:
            self._outputs = call.again()
        self._require(self._outputs, "it returns no tensor, tuple or mapping of tensors")
        require_finite(where, self._outputs[:1])

    def ffn(self, named: Sequence[nn.Module] = ()) -> Found | None:
        """The block's FFN, or None if it has none. `named` are its parts, if the user gave them."""
        parts = [*named] or self._parts(anatomy.opened(self._call.module))
        if not any(map(self._calls_of, parts)):
            self._require(not parts, f"its FFN ({self._listed(parts)}) is never called as a module")
            return None
        for part in parts:
            self._require(
                self._token_reach(part) <= _SHORT_REACH,
                f"{self._names[part]} mixes tokens, and an FFN acts on each token alone",
            )
            fed = self._fed_by(part, parts)
            self._require(
                not fed,
                f"it runs two FFNs in turn ({self._listed([part, *fed])}), so it has no one Z",
            )
        ffn = [end for part in parts for end in self._without_residual(part)]
        self._require_complete(parts, ffn)
        return Found(tuple(ffn), self._projection(ffn), self._stream(ffn))

    def _require(self, condition: object, reason: str) -> None:
        require(condition, f"{self._where} cannot be read: {reason}.")

    def _listed(self, modules: Sequence[nn.Module]) -> str:
        return ", ".join(self._names[module] for module in modules)

    def _calls_of(self, module: nn.Module) -> list[Call]:
        return [call for call in self._calls if call.module is module]

    def _linears_called(self, within: nn.Module) -> list[nn.Module]:
        linears = anatomy.linears(within)
        return [*dict.fromkeys(call.module for call in self._calls if call.module in linears)]

    def _parts(self, owner: nn.Module) -> list[nn.Module]:
        """The parts of `owner` that make up its FFN.

        These are the parts named as an FFN, and any that act as one in parallel with them, as a
        shared expert does. Without such a name, they are the parts that act as an FFN, or else the
        last of `owner`'s own linear maps.
        """
        named = anatomy.named_as_ffn(owner)
        others = {part: name for name, part in anatomy.parts(owner) if part not in named}
        # A list counts whole, since this text need not reach every expert in it.
        names = {name for part, name in others.items() if self._acts_as_ffn(part)}
        alike = [part for part, name in others.items() if name in names]
        if named:
            fed = {each for part in named for each in self._fed_by(part, alike)}
            return named + [p for p in alike if p not in fed and not self._fed_by(p, named)]
        bare = [inside[0] for inside in map(anatomy.linears, others) if len(inside) == 1]
        return alike or self._inline_ffn([p for p in self._linears_called(owner) if p in bare])

    def _inline_ffn(self, linears: list[nn.Module]) -> list[nn.Module]:
        """For an FFN written inline as bare `linears`, the last of them. Otherwise nothing."""
        if len(linears) < 2 or self._token_reach(last := linears[-1]):
            return []
        width = anatomy.weight_of(last).shape[0]
        for before, other in pairwise(linears[:-1]):
            ends_one = anatomy.weight_of(other).shape[0] == width and self._fed_by(before, [other])
            both = self._listed([other, last])
            self._require(
                not ends_one or self._token_reach(other) or self._fed_by(other, [last]),
                f"two linear maps end an FFN ({both}). Name its parts with ffn=",
            )
        return [last]

    def _acts_as_ffn(self, part: nn.Module) -> bool:
        """Whether it maps each token alone, through several matrices, back to the same width."""
        calls = self._calls_of(part)
        if anatomy.is_linear(part) or len(anatomy.matrices(part)) < 2 or not calls:
            return False
        ends = calls[0].inputs[:1] + calls[0].again()[:1]
        sizes = [(end.numel(), end.shape[-1:]) for end in ends]  # it may flatten the batch
        return len(ends) == 2 and sizes[0] == sizes[1] and self._token_reach(part) == 0

    def _token_reach(self, part: nn.Module) -> int:
        """How many tokens ahead a NaN in the first token spreads through `part`. An FFN's is 0.

        A bare linear map is taken as the end of an FFN that starts at the linear map before it.
        """
        if not self._calls_of(part):
            return 0
        if anatomy.is_linear(part):
            order = self._linears_called(self._call.module)
            self._require(order.index(part), f"{self._names[part]} is not the end of an FFN")
            with recording([part]) as calls:
                self._call.again({order[order.index(part) - 1]: first_token_nan})
            reached = calls[0].inputs[0]
        else:
            call = self._calls_of(part)[0].copied()
            for states in call.inputs:
                states.copy_(first_token_nan(states))
            reached = call.again()[0]
        rows = reached.reshape(-1, reached.shape[-1]).isnan().any(dim=1)
        return max(rows.nonzero().flatten().tolist(), default=0)

    def _fed_by(self, source: nn.Module, parts: Sequence[nn.Module]) -> list[nn.Module]:
        """Those of `parts` whose input depends on the output of `source`."""
        if not parts or not self._calls_of(source):
            return []
        with recording(parts) as calls:
            self._call.again({source: all_nan})
        fed = (call.module for call in calls if any(each.isnan().any() for each in call.inputs))
        return [*dict.fromkeys(fed)]

    def _without_residual(self, part: nn.Module) -> list[nn.Module]:
        """`part`, or the FFN inside it if it adds the residual stream itself, as Bloom's does."""
        calls = self._calls_of(part)
        if (
            not calls
            or anatomy.is_linear(part)
            or not _tokens_differ(_without_weights(calls[0])[0])
        ):
            return [part]
        inner = self._parts(part)
        self._require(inner, f"{self._names[part]} adds the residual stream to no FFN of its own")
        return [end for each in inner for end in self._without_residual(each)]

    def _require_complete(self, parts: Sequence[nn.Module], ffn: Sequence[nn.Module]) -> None:
        """Require that once `ffn` outputs zero, no weight of `parts` or of bare experts matters."""
        held = {id(weight) for part in parts for weight in anatomy.matrices(part).values()}
        weights = [
            name
            for name, weight in anatomy.matrices(self._call.module).items()
            if id(weight) in held or ("." not in name and weight.squeeze().ndim > 2)
        ]
        silenced, emptied = (self._call.again(silent(ffn), zeroed) for zeroed in ((), weights))
        changed = self._changed_by(ffn)
        self._require(
            all(same(silenced[index], emptied[index]) for index in changed[:1]),
            f"with {self._listed(ffn)} at zero its output is not settled. Part of its FFN is "
            "no module, or the block keeps a state from call to call",
        )

    def _changed_by(self, ffn: Sequence[nn.Module]) -> list[int]:
        """The indices of the block's outputs that depend on the FFN."""
        outputs = self._call.again(dict.fromkeys(ffn, all_nan))
        return [index for index, output in enumerate(outputs) if output.isnan().any()]

    def _projection(self, ffn: Sequence[nn.Module]) -> nn.Module | None:
        """The last linear map through which all of the FFN's output passes."""
        if anatomy.has_experts([*ffn]):
            return None
        call = self._calls_of(ffn[0])[0]
        width = call.again()[0].shape[-1]
        for linear in reversed(self._linears_called(ffn[0])):
            if not _tokens_differ(call.again(silent([linear]))[0]):
                fits = anatomy.weight_of(linear).shape[0] == width
                return linear if fits and len(self._calls_of(linear)) == 1 else None
        return None

    def _stream(self, ffn: Sequence[nn.Module]) -> tuple[int, ...]:
        """The indices of the block's outputs that add up to the residual stream."""
        changed = self._changed_by(ffn)
        self._require(changed, f"its output does not depend on {self._listed(ffn)}")
        shape = self._outputs[changed[0]].shape
        self._require(
            by_token(self._outputs[changed[0]], self._tokens) is not None,
            f"it turns {self._tokens} tokens into states of shape {tuple(shape)}, which do not "
            "match the tokens one to one",
        )
        for end in filter(anatomy.is_linear, ffn):
            fits = anatomy.weight_of(end).shape[0] == shape[-1]
            self._require(fits, f"{self._names[end]} is not the end of an FFN")
        alike = [index for index, each in enumerate(self._outputs) if each.shape == shape]
        stream = changed[:1] if len(alike) == 1 else self._stream_among(alike, changed)
        silenced = self._call.again(silent(ffn))
        self._require(
            _tokens_differ(total([silenced[index] for index in stream])),
            "with its FFN at zero every token has the same state, so no residual stream passes "
            "through it",
        )
        return tuple(stream)

    def _stream_among(self, alike: list[int], changed: list[int]) -> list[int]:
        """The stream among several outputs of one shape, of which `changed` depend on the FFN.

        It is one output that holds both the block's input and the FFN's update, or else a pair:
        some blocks return (update, residual), and leave the sum to the next block.
        """
        emptied = _without_weights(self._call)
        whole = [index for index in alike if index in changed and _tokens_differ(emptied[index])]
        if whole:
            return whole[:1]
        given = [each for each in self._call.inputs if each.shape == emptied[alike[0]].shape]
        self._require(
            len(alike) == 2 and given and same(total([emptied[i] for i in alike]), total(given)),
            f"it returns {len(alike)} states, and neither one of them nor the sum of a pair is "
            "the residual stream",
        )
        return alike


def _without_weights(call: Call) -> list[torch.Tensor]:
    """The outputs with all matrices and biases at zero. Only a skip connection then passes."""
    biases = [name for name, _ in call.module.named_parameters() if name.endswith("bias")]
    return call.again(zeroed=[*anatomy.matrices(call.module), *biases])


def _tokens_differ(states: torch.Tensor) -> bool:
    rows = states.reshape(-1, states.shape[-1]).nan_to_num()
    return bool((rows != rows[:1]).any())
