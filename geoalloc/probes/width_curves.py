"""The error and the loss of narrowed FFNs: one layer at each width, or all layers at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from geoalloc.allocation.calibration import CurveSettings, LayerCurve, ScheduleLosses
from geoalloc.config.calibrate import Calibrate
from geoalloc.config.fields import hashed_settings
from geoalloc.probes.narrowing import Narrowing, ffn_widths
from geoalloc.probes.refit import Narrowed
from geoalloc.probes.replay import Replay
from geoalloc.system.errors import require


def kept_neurons(width: int, share: float) -> int:
    return max(1, min(width - 1, round(share * width)))


class WidthCurves:
    """Eq. 12's error at each of `calibrate.widths`, and the rise in loss that comes with it."""

    def __init__(
        self, model: Any, tokenizer: Any, texts: Sequence[str], settings: Calibrate
    ) -> None:
        self.widths, self._settings = ffn_widths(model), settings
        widest = kept_neurons(max(self.widths), settings.widths[-1])
        self._narrowing = Narrowing(
            model, tokenizer, texts, settings, widest=widest, for_check=False
        )
        self.ran = CurveSettings(**hashed_settings(settings) | vars(self._narrowing.ran))
        self._replay = Replay(model, self._narrowing.scored)
        self.baseline = self._replay.losses()

    def measure(self, layer: int) -> LayerCurve:
        """One layer, counted from 0."""
        shares, width = self._settings.widths, self.widths[layer]
        kept = [kept_neurons(width, share) for share in shares]
        refit = self._narrowing.refit(layer, kept[-1])
        projections = [refit.narrowed(count) for count in kept]
        self._replay.skip_to(layer)
        rises = []
        for share in self._settings.spliced:
            with self._narrowing.spliced(layer, projections[shares.index(share)]):
                rises.append((self._replay.losses() - self.baseline).tolist())
        scores = self._scores(layer, refit.narrowed(0), projections)
        if layer == len(self.widths) - 1:
            require(
                np.allclose(self._replay.losses(), self.baseline, rtol=0, atol=1e-6),
                "Cannot calibrate this model: a block depends on more than the output of the "
                "block before it. Use a decoder of a supported family.",
            )
        return LayerCurve(width, kept, rises, *scores)

    def _scores(
        self, layer: int, constant: Narrowed, projections: list[Narrowed]
    ) -> tuple[list[list[float]], list[float], list[float]]:
        """Take the scored sequences through the intact layer, and score each projection on it."""
        site = self._narrowing.sites[layer]
        # In Gemma and OLMo 2 a norm lies between the projection and the residual stream.
        normed = site.projection not in site.update.modules()
        update = site.update if normed else torch.nn.Identity()
        masks: list[torch.Tensor] = []
        errors, cosines = [], []

        def means(values: torch.Tensor) -> torch.Tensor:
            return (values.double() * masks[-1]).sum(dim=-1) / masks[-1].sum(dim=-1)

        def score(neurons: torch.Tensor, whole: torch.Tensor, counted: torch.Tensor) -> None:
            masks.append(counted)
            target = update(whole)
            misses = (update(each(neurons)) - target for each in (constant, *projections))
            errors.append(torch.stack([means(miss.square().sum(dim=-1)) for miss in misses]))

        def compare(block: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
            before = args[0] if args else kwargs["hidden_states"]
            after = output[0] if isinstance(output, tuple) else output
            cosines.append(means(torch.cosine_similarity(before.double(), after.double(), dim=-1)))

        with (
            self._narrowing.hooked(layer, score),
            site.block.register_forward_hook(compare, with_kwargs=True),
        ):
            self._replay.skip_to(layer + 1)
        without_neurons, *by_width = torch.cat(errors, dim=1).tolist()
        return by_width, without_neurons, torch.cat(cosines).tolist()


def schedule_losses(
    model: Any,
    tokenizer: Any,
    texts: Sequence[str],
    settings: Calibrate,
    schedules: list[list[int]],
) -> ScheduleLosses:
    """Each sequence's loss with every FFN narrowed by each schedule, and with none narrowed.

    Each schedule carries its own residual stream, so only one layer's refits exist at a time.
    """
    narrower = [
        {kept for kept in column if kept < width}
        for width, column in zip(ffn_widths(model), zip(*schedules, strict=True), strict=True)
    ]
    widest = max(set().union(*narrower))
    narrowing = Narrowing(model, tokenizer, texts, settings, widest=widest, for_check=True)
    replays = [Replay(model, narrowing.scored) for _ in schedules]
    for layer, wanted in enumerate(tqdm(narrower, desc="Checking schedules", unit="layer")):
        if not wanted:
            continue
        refit = narrowing.refit(layer, max(wanted))
        for schedule, replay in zip(schedules, replays, strict=True):
            if schedule[layer] in wanted:
                with narrowing.spliced(layer, refit.narrowed(schedule[layer])):
                    replay.skip_to(layer + 1)
        del refit
    baseline = Replay(model, narrowing.scored).losses().tolist()
    losses = [replay.losses().tolist() for replay in replays]
    return ScheduleLosses(narrowing.ran, schedules, baseline, losses)
