"""Narrow a model's FFNs through hooks, one layer at a time. No weight is ever written."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from geoalloc.allocation.calibration import Refitting
from geoalloc.errors import UserError, require
from geoalloc.probes.refit import Moments, Narrowed, Refit
from geoalloc.probes.replay import Replay, perturbable_sites, replays_exactly
from geoalloc.probes.running import run
from geoalloc.probes.sequences import ordinary_tokens, token_sequences
from geoalloc.probes.sites import Site, trial_ids
from geoalloc.probes.trials import recording
from geoalloc.reference.settings import Calibrate

SCORED_SHARE = 0.25  # of the documents; the others serve the refit

# Takes a projection's input and output, and the mask of the tokens that count.
_Hook = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor | None]


def split_documents(
    texts: Sequence[str], seed: int, *, for_check: bool
) -> tuple[list[str], list[str]]:
    """The documents to fit on, and those to score on.

    The check scores other documents than the curves do. Otherwise `calibrated` would be judged
    on the very losses that gave its λ.
    """
    distinct = list(dict.fromkeys(texts))
    require(
        len(distinct) >= 2,
        "Calibration fits on some documents and scores on others, and only one is held out. "
        "Give more text (data.probe_share), or cut it finer (data.document_chars).",
    )
    shuffled = [distinct[index] for index in np.random.default_rng(seed).permutation(len(distinct))]
    if for_check:
        shuffled.reverse()
    scored = math.ceil(SCORED_SHARE * len(shuffled))
    return shuffled[scored:], shuffled[:scored]


def narrowable_sites(model: Any) -> list[Site]:
    sites, cannot = (
        perturbable_sites(model, "calibrate"),
        f"Cannot calibrate {type(model).__name__}:",
    )
    require(
        replays_exactly(model, sites),
        f"{cannot} a block depends on more than the output of the block before it, so its layers "
        "cannot be narrowed one after another. `measure` and `diagnose` can read it.",
    )
    with recording([sites[0].block]) as calls:
        run(model, ids := trial_ids(model))
    require(
        calls[0].inputs[0].shape[:2] != (len(ids), 1),
        f"{cannot} it orders its states by token and then by sequence. `diagnose` can read it.",
    )
    return sites


def by_sequence(states: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """As (sequences, tokens, features), from states that may be flat or have several streams."""
    for axis in range(states.ndim - 2):
        if states.shape[axis : axis + 2] == shape:
            return states.movedim((axis, axis + 1), (0, 1)).flatten(2)
    return states.reshape(*shape, -1)


def ffn_widths(model: Any, sites: Sequence[Site]) -> list[int]:
    widths = [site.weight.shape[1] for site in sites]
    require_unpadded(model, widths)
    return widths


def require_unpadded(model: Any, counts: Sequence[int]) -> None:
    """Refuse to take shares of `counts`, one a layer, if they include an export's dead neurons."""
    trained = getattr(model.config, "ffn_widths", counts)
    for layer, (count, width) in enumerate(zip(counts, trained, strict=True), 1):
        require(
            count <= width,
            f"The reference is an export whose layer {layer} is padded with zeros beyond its "
            f"{width:,} neurons, and the padding would be counted. Set reference.source= to the "
            "run folder that it was exported from.",
        )


class Narrowing:
    """A model, the text that refits it to at most `widest` neurons, and sequences to score on.

    Position 0 and special tokens are attention sinks, which a few neurons make. They enter no fit
    and no error, and keep the whole FFN, or a rise in loss would measure the loss of the sink.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        texts: Sequence[str],
        settings: Calibrate,
        *,
        widest: int,
        for_check: bool,
        sites: Sequence[Site] = (),
    ) -> None:
        self.model, self._tokenizer = model, tokenizer
        self.sites = sites or narrowable_sites(model)
        fit_texts, scored_texts = split_documents(texts, settings.seed, for_check=for_check)
        self.scored = token_sequences(
            model,
            tokenizer,
            scored_texts,
            count=settings.check_sequences if for_check else settings.sequences,
            length=settings.length,
            seed=settings.seed,
        )
        fit = self._fit_sequences(fit_texts, settings, widest)
        self._fit = Replay(model, fit, self.sites)
        dtype = str(model.dtype).removeprefix("torch.")
        self.ran = Refitting(self.scored.shape[1], dtype, self._counted(fit), len(scored_texts))

    def _counted(self, sequences: np.ndarray) -> int:
        # The last token is only ever a target.
        return int(ordinary_tokens(self._tokenizer, sequences[:, :-1]).sum())

    def _fit_sequences(self, texts: list[str], settings: Calibrate, widest: int) -> np.ndarray:
        needed, length = settings.tokens_per_neuron * widest, self.scored.shape[1]
        sequences = self.scored[:0]
        while (lacking := needed - self._counted(sequences)) > 0:
            count = len(sequences) + math.ceil(lacking / (length - 2))
            try:
                sequences = token_sequences(
                    self.model,
                    self._tokenizer,
                    texts,
                    count=count,
                    length=length,
                    seed=settings.seed,
                )
            except UserError as error:
                raise UserError(
                    f"Too few tokens: refitting {widest:,} neurons takes {needed:,}, and the "
                    f"{len(texts)} documents to fit on hold fewer. Give more text "
                    "(data.probe_share), or lower calibrate.widths or calibrate.budget."
                ) from error
        return sequences

    def refit(self, layer: int, widest: int) -> Refit:
        """From the intact model's activations. Layers count from 0, and rising order is fastest."""
        site = self.sites[layer]
        moments = Moments(site.weight.shape[1], site.weight.device)
        self._fit.skip_to(layer)
        with self.hooked(layer, lambda neurons, _, counted: moments.add(neurons[counted])):
            self._fit.skip_to(layer + 1)
        require(
            moments.mean().isfinite().all(),
            f"Layer {layer + 1} has NaN or infinite activations. Check the weights.",
        )
        return Refit(moments, site.weight, getattr(site.projection, "bias", None), widest)

    def spliced(self, layer: int, narrowed: Narrowed) -> Any:
        """A context in which the model runs with `narrowed` as that layer's output projection."""
        return self.hooked(
            layer,
            lambda neurons, whole, counted: narrowed(neurons).where(counted[..., None], whole),
        )

    @contextmanager
    def hooked(self, layer: int, hook: _Hook) -> Iterator[None]:
        """Call `hook` on the layer's output projection. What it returns replaces the output."""
        counted = torch.empty(0)

        def read_ids(module: Any, args: tuple) -> None:
            nonlocal counted
            mask = ordinary_tokens(self._tokenizer, args[0].cpu().numpy())
            counted = torch.as_tensor(mask, device=args[0].device)

        def apply(module: Any, args: tuple, output: torch.Tensor) -> torch.Tensor | None:
            neurons, whole = (by_sequence(x.float(), counted.shape) for x in (args[0], output))
            replaced = hook(neurons, whole, counted)
            return None if replaced is None else replaced.reshape(output.shape)

        with (
            self.model.get_input_embeddings().register_forward_pre_hook(read_ids),
            self.sites[layer].linear.register_forward_hook(apply),
        ):
            yield
