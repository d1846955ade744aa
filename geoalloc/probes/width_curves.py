"""The error and the loss of narrowed FFNs: one layer at each width, or all layers at once."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tqdm import tqdm

from geoalloc.allocation.calibration import CurveSettings, LayerCurve, ScheduleLosses
from geoalloc.probes.narrowing import Narrowing, by_sequence, ffn_widths, narrowable_sites
from geoalloc.probes.refit import Narrowed
from geoalloc.probes.replay import Replay
from geoalloc.probes.sites import Site
from geoalloc.probes.trials import Call, intercepting
from geoalloc.reference.settings import Calibrate
from geoalloc.settings import hashed_settings


def kept_neurons(width: int, share: float) -> int:
    return max(1, min(width - 1, round(share * width)))


class WidthCurves:
    """Eq. 12's error at each of `calibrate.widths`, and the rise in loss that comes with it."""

    def __init__(
        self, model: Any, tokenizer: Any, texts: Sequence[str], settings: Calibrate
    ) -> None:
        sites = narrowable_sites(model)
        self.widths, self._settings = ffn_widths(model, sites), settings
        widest = kept_neurons(max(self.widths), settings.widths[-1])
        self._narrowing = Narrowing(
            model, tokenizer, texts, settings, widest=widest, for_check=False, sites=sites
        )
        self.ran = CurveSettings(**hashed_settings(settings) | vars(self._narrowing.ran))
        self._replay = Replay(model, self._narrowing.scored, sites)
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
        return LayerCurve(width, kept, rises, *scores)

    def _scores(
        self, layer: int, constant: Narrowed, projections: list[Narrowed]
    ) -> tuple[list[list[float]], list[float], list[float]]:
        """Take the scored sequences through the intact layer, and score each projection on it."""
        site = self._narrowing.sites[layer]
        batches: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        calls: list[Call] = []
        results: list[list[torch.Tensor]] = []

        def keep(neurons: torch.Tensor, whole: torch.Tensor, counted: torch.Tensor) -> None:
            batches.append((neurons, whole.clone(), counted))  # Falcon adds to it in place

        with (
            self._narrowing.hooked(layer, keep),
            intercepting(site.block, lambda call: calls.append(call.copied()), results.append),
        ):
            self._replay.skip_to(layer + 1)
        errors, cosines = [], []
        with self._replay.computing():
            for (neurons, whole, counted), call, outputs in zip(
                batches, calls, results, strict=True
            ):
                narrowed = (each(neurons) for each in (constant, *projections))
                misses = _misses(site, call, whole, narrowed, counted)
                errors.append(
                    torch.stack([_means(m.square().sum(dim=-1), counted) for m in misses])
                )
                ends = (site.input_state(call, outputs), site.state(outputs))
                before, after = (by_sequence(end, counted.shape).double() for end in ends)
                cosines.append(_means(torch.cosine_similarity(before, after, dim=-1), counted))
        without_neurons, *by_width = torch.cat(errors, dim=1).tolist()
        return by_width, without_neurons, torch.cat(cosines).tolist()


def _means(values: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    return (values.double() * counted).sum(dim=-1) / counted.sum(dim=-1)


def _misses(
    site: Site,
    call: Call,
    whole: torch.Tensor,
    narrowed: Iterator[torch.Tensor],
    counted: torch.Tensor,
) -> Iterator[torch.Tensor]:
    """How far the block's output moves when its projection gives each of `narrowed`."""
    projection, update = site.linear, site.ffn[0]

    def moved(given: torch.Tensor) -> torch.Tensor:
        if site.layout:  # in Gemma and OLMo 2 a norm lies between the projection and the stream
            return given if projection in update.modules() else update(given)
        kept = given.where(counted[..., None], whole)
        outputs = call.again({projection: lambda output: kept.reshape(output.shape).clone()})
        return by_sequence(site.state(outputs), counted.shape)

    target = moved(whole)
    return (moved(given) - target for given in narrowed)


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
    sites = narrowable_sites(model)
    narrower = [
        {kept for kept in column if kept < width}
        for width, column in zip(
            ffn_widths(model, sites), zip(*schedules, strict=True), strict=True
        )
    ]
    widest = max(set().union(*narrower))
    narrowing = Narrowing(
        model, tokenizer, texts, settings, widest=widest, for_check=True, sites=sites
    )
    replays = [Replay(model, narrowing.scored, sites) for _ in schedules]
    for layer, wanted in enumerate(tqdm(narrower, desc="Checking schedules", unit="layer")):
        if not wanted:
            continue
        refit = narrowing.refit(layer, max(wanted))
        for schedule, replay in zip(schedules, replays, strict=True):
            if schedule[layer] in wanted:
                with narrowing.spliced(layer, refit.narrowed(schedule[layer])):
                    replay.skip_to(layer + 1)
        del refit
    baseline = Replay(model, narrowing.scored, sites).losses().tolist()
    losses = [replay.losses().tolist() for replay in replays]
    return ScheduleLosses(narrowing.ran, schedules, baseline, losses)
