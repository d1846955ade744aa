"""Read the residual stream around each FFN: H, the block's output, and Z, that without the FFN."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from geoalloc.errors import UserError, require
from geoalloc.probes.layouts import reading_by_layout
from geoalloc.probes.running import Forward, run
from geoalloc.probes.sequences import Sample
from geoalloc.probes.sites import Site, ffn_sites
from geoalloc.probes.trials import (
    Call,
    by_token,
    intercepting,
    recording,
    require_finite,
    same,
    silent,
)

FURTHER = ("block_input", "activations")  # what a statistic may ask for beyond Z and H


@dataclass(frozen=True)
class LayerStates:
    """One layer on one sequence, as (tokens, hidden) float32 arrays."""

    all_z: np.ndarray  # at the sample's `positions`
    z: np.ndarray  # these two at the tokens of its cloud
    h: np.ndarray
    further: dict[str, np.ndarray] = field(default_factory=dict)  # at those tokens too

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.all_z, self.z, self.h, *self.further.values()))


def capture(
    model: Any,
    sample: Sample,
    further: Collection[str] = (),
    sites: Sequence[Site] | None = None,
    forward: Forward | None = None,
) -> list[LayerStates]:
    """Run the model on one sequence, and return each layer's Z, H and `further` states."""
    sites = sites or ffn_sites(model, ids=sample.ids)
    require_further(sites, further)
    states: list[LayerStates] = []
    with ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(_watching(site, sample, further, states.append))
        run(model, sample.ids, forward)
    require(
        len(states) == len(sites),
        f"Cannot read {type(model).__name__}: its {len(sites)} blocks ran {len(states)} times.",
    )
    return states


def require_further(sites: Sequence[Site], further: Collection[str]) -> None:
    """Stop if `further` asks for activations that some layer does not have."""
    for site in sites if "activations" in further else ():
        require(
            site.projection is not None,
            f"{site.where} has no activations to give a statistic: its FFN is a mixture of "
            "experts, or ends in no one linear map.",
        )


@contextmanager
def _watching(
    site: Site, sample: Sample, further: Collection[str], keep: Callable[[LayerStates], None]
) -> Iterator[None]:
    """Hooks that pass one block's states to `keep` as it returns, and hold nothing after."""

    def rows(states: torch.Tensor) -> np.ndarray:
        tokens = by_token(states, len(sample.ids))
        if tokens is None:
            raise UserError(
                f"{site.where} cannot be read: it turns {len(sample.ids)} tokens into states of "
                f"shape {tuple(states.shape)}. If the model pads its input, use a length that "
                "needs no padding."
            )
        tokens = tokens[sample.positions].cpu()
        require_finite(site.where, [tokens])
        return tokens.float().numpy()

    asked: dict[str, np.ndarray] = {}
    given: list[Call] = []

    def finish(z: torch.Tensor, h: torch.Tensor) -> None:
        all_z = rows(z)
        keep(LayerStates(all_z, all_z[sample.cloud], rows(h)[sample.cloud], dict(asked)))

    def read_input(outputs: list[torch.Tensor]) -> None:
        asked["block_input"] = rows(site.input_state(given.pop(), outputs))[sample.cloud]

    def read_activations(module: Any, args: tuple) -> None:
        asked["activations"] = rows(args[0])[sample.cloud]

    with ExitStack() as hooks:
        if "block_input" in further:
            # A trial of the block passes through these hooks too, and the real call comes last.
            note = lambda call: given.append(call.copied())  # noqa: E731
            hooks.enter_context(intercepting(site.block, note, read_input))
        if "activations" in further and site.projection is not None:
            hooks.enter_context(site.projection.register_forward_pre_hook(read_activations))
        if site.layout:
            hooks.enter_context(reading_by_layout(site.layout, site.block, site.where, finish))
        else:
            hooks.enter_context(_reading_by_trial(site, finish))
        yield


@contextmanager
def _reading_by_trial(
    site: Site, keep: Callable[[torch.Tensor, torch.Tensor], None]
) -> Iterator[None]:
    """Hooks that pass Z and H to `keep`. Z comes from an extra call with the FFN at zero.

    Both calls must hand the FFN the same input. Otherwise they differ by more than the FFN.
    """
    silenced: list[torch.Tensor] = []
    tried: list[Call] = []

    def before(call: Call) -> None:
        calls.clear()
        silenced.append(site.state(call.again(silent(site.ffn))))
        tried[:] = calls
        calls.clear()

    def after(outputs: list[torch.Tensor]) -> None:
        z, h = silenced.pop(), site.state(outputs)
        require_finite(site.where, [z, h])
        first, second = ([x for call in each for x in call.inputs[:1]] for each in (tried, calls))
        require(first, f"{site.where} cannot be read: its FFN did not run on this text.")
        require(
            len(first) == len(second) and all(map(same, first, second)),
            f"{site.where} cannot be read: called twice on the same input, it gave its FFN "
            "different states. It keeps a state from call to call.",
        )
        tried.clear()
        calls.clear()
        keep(z, h)

    with recording(site.ffn) as calls, intercepting(site.block, before, after):
        yield
