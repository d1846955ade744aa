"""Read the residual stream around each FFN: Z before it, and H = Z + update after it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from geoalloc.probes.sequences import Sample
from geoalloc.probes.sites import Site, ffn_sites
from geoalloc.system.errors import require

# What a statistic may ask for beyond Z and H: each is the input of one module of the site.
FURTHER: dict[str, Callable[[Site], torch.nn.Module]] = {
    "block_input": lambda site: site.block,
    "activations": lambda site: site.projection,
}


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


@contextmanager
def observing(model: Any) -> Iterator[None]:
    """Run `model` without dropout, gradients, autocast or compilation, and leave no trace."""
    modes = {module: module.training for module in model.modules()}
    device = model.device
    try:
        # Not eval(): some modules override it to merge weights, which does not undo bit for bit.
        for module in modes:
            module.training = False
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def capture(model: Any, sample: Sample, further: Collection[str] = ()) -> list[LayerStates]:
    """Run the model without its output head on one sequence, and check every layer's states."""
    sites = ffn_sites(model)
    states: list[LayerStates] = []
    with observing(model), ExitStack() as hooks:
        for layer, site in enumerate(sites, start=1):
            _watch(site, f"Layer {layer} of {len(sites)}", sample, further, hooks, states.append)
        ids = torch.as_tensor(sample.ids, device=model.device)
        model.base_model(input_ids=ids[None], use_cache=False)
    require(
        len(states) == len(sites),
        f"Cannot read {type(model).__name__}: its {len(sites)} blocks ran {len(states)} times.",
    )
    return states


def _watch(
    site: Site,
    where: str,
    sample: Sample,
    further: Collection[str],
    hooks: ExitStack,
    keep: Callable[[LayerStates], None],
) -> None:
    """Hook one block. What it adds up to H is held only until the block returns."""
    terms: list[torch.Tensor] = []  # of Z
    updates: list[torch.Tensor] = []
    asked: dict[str, np.ndarray] = {}

    def tokens(value: Any) -> torch.Tensor:
        states = value[0] if isinstance(value, tuple) else value
        return states[0, sample.positions].cpu()

    def read_input(module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        terms.append(tokens(args or kwargs["hidden_states"]))

    def read_further(name: str, module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        asked[name] = tokens(args or kwargs["hidden_states"]).float().numpy()[sample.cloud]

    def read_output(module: Any, args: tuple, output: Any) -> None:
        terms.append(tokens(output))

    def read_update(module: Any, args: tuple, output: Any) -> None:
        updates.append(tokens(output))

    def finish(module: Any, args: tuple, output: Any) -> None:
        h = tokens(output)
        _check(site, where, [*terms, *updates], h)
        z = torch.stack([term.float() for term in terms]).sum(dim=0).numpy()
        keep(LayerStates(z, z[sample.cloud], h.float().numpy()[sample.cloud], dict(asked)))
        terms.clear()
        updates.clear()

    first = site.block if site.z is None else site.z
    hooks.enter_context(first.register_forward_pre_hook(read_input, with_kwargs=True))
    for name in further:
        module, hook = FURTHER[name](site), partial(read_further, name)
        hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
    if site.attention is not None:
        hooks.enter_context(site.attention.register_forward_hook(read_output))
    hooks.enter_context(site.update.register_forward_hook(read_update))
    hooks.enter_context(site.block.register_forward_hook(finish))


def _check(site: Site, where: str, terms: list[torch.Tensor], h: torch.Tensor) -> None:
    """Require that `terms` add up to `h`, in every coordinate, to the rounding of their dtype.

    A bound on norms would be too loose: a few huge coordinates of Z can hide a whole update.
    """
    require(
        all(states.isfinite().all() for states in (*terms, h)),
        f"{where} has NaN or infinite states. Check the weights, or use a wider dtype.",
    )
    precision = max((torch.finfo(states.dtype) for states in (*terms, h)), key=lambda f: f.eps)
    agrees = len(terms) >= 2 and all(term.shape == h.shape for term in terms)
    if agrees:
        stacked = torch.stack([term.double() for term in terms])
        bound = 2 * precision.eps * stacked.abs().sum(dim=0) + precision.tiny
        agrees = bool(((stacked.sum(dim=0) - h).abs() <= bound).all())
    layout = site.layout
    z = f"the input of {layout.z}" if layout.z else f"the block's input plus {layout.attention}"
    require(
        agrees,
        f"{where} cannot be read: Z ({z}) plus the update (the output of {layout.update}) is not "
        f"the block's output, as it is in {layout.family}. Use a decoder of a supported family.",
    )
