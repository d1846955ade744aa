"""Narrow a trained model's FFNs for `calibrate`, and measure the error and the loss that follow.

An FFN keeps its strongest neurons, and its output projection is refitted to them by least squares.
Hooks splice the refit in, so no weight is ever written.

Where a norm follows the FFN, another way of narrowing could err less: the refit minimises the error
before that norm, and the score is taken after it. Beyond the weights, the device holds up to about
four float64 matrices of width × width.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from geoalloc.allocation.measurements import CurveSettings, LayerCurve, Refitting, ScheduleLosses
from geoalloc.errors import UserError, require
from geoalloc.probes.running import dtype_of, run
from geoalloc.probes.sensitivity import Replay, perturbable_sites, replays_exactly
from geoalloc.probes.sequences import token_sequences, vocabulary
from geoalloc.probes.sites import Site, trial_ids
from geoalloc.probes.trials import Call, intercepting, recording
from geoalloc.reference.settings import Calibrate
from geoalloc.settings import hashed_settings

SCORED_SHARE = 0.25  # of the documents; the others serve the refit
# Of each neuron's own variance. It keeps duplicates solvable, and pulls a neuron's column
# towards its original one, so dropping neurons that do nothing costs exactly nothing.
RIDGE = 1e-4
_STRIPS = 8  # only a triangle of the Gram matrix is computed, in this many strips

# Takes a projection's input and output, and the mask of the tokens that count.
_Hook = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor | None]


class Moments:
    """The mean and covariance of a layer's activations, a batch at a time."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._count = 0
        self._origin = torch.zeros(width, device=device)
        self._sum = torch.zeros(width, dtype=torch.float64, device=device)
        self._upper = torch.zeros(width, width, dtype=torch.float64, device=device)

    def add(self, activations: torch.Tensor) -> None:
        """Take in float32 activations of shape (tokens, width)."""
        if not self._count:
            # Products in float32 are twice as fast, and accurate enough about a near mean.
            self._origin = activations.mean(dim=0)
        centred = activations - self._origin
        self._count += len(centred)
        self._sum += centred.sum(dim=0)
        step = -(-len(self._sum) // _STRIPS)
        for start in range(0, len(self._sum), step):
            rows = slice(start, start + step)
            self._upper[rows, start:] += centred[:, rows].T @ centred[:, start:]

    def mean(self) -> torch.Tensor:
        return self._origin + self._sum / self._count

    def covariance(self) -> torch.Tensor:
        products = self._upper.triu()
        products += self._upper.triu(1).T
        offset = self._sum / self._count
        return products.div_(self._count).addr_(offset, offset, alpha=-1)


@dataclass(frozen=True)
class Narrowed:
    """An output projection that reads only the `kept` neurons."""

    kept: torch.Tensor  # (width,)
    weight: torch.Tensor  # (width, hidden)
    intercept: torch.Tensor  # (hidden,)

    def __call__(self, activations: torch.Tensor) -> torch.Tensor:
        return activations[..., self.kept] @ self.weight + self.intercept


class Refit:
    """The narrowed projections of one layer, up to `widest` neurons.

    Neurons are ranked by spread times column norm. The kept sets are thus nested, and the leading
    blocks of one Cholesky factor solve every width.
    """

    def __init__(
        self, moments: Moments, weight: torch.Tensor, bias: torch.Tensor | None, widest: int
    ) -> None:
        """`weight` has shape (hidden, width)."""
        weight, covariance = weight.detach().double(), moments.covariance()
        variance = covariance.diagonal().clamp(min=0)
        strength = variance.sqrt() * weight.norm(dim=0)
        self._order = strength.argsort(descending=True, stable=True)[:widest]
        self._mean = moments.mean()
        # The variance of a constant neuron is only the rounding of its mean.
        padded = variance + RIDGE * (variance + (1e-3 * self._mean) ** 2)
        covariance.diagonal().copy_(padded.where(padded > 0, 1))
        rows = covariance[self._order]
        self._factor = torch.linalg.cholesky(rows[:, self._order])
        self._whitened = torch.linalg.solve_triangular(self._factor, rows @ weight.T, upper=False)
        self._mean_output = weight @ self._mean + (0 if bias is None else bias.detach())

    def narrowed(self, width: int) -> Narrowed:
        kept, factor = self._order[:width], self._factor[:width, :width]
        weight = torch.linalg.solve_triangular(factor.T, self._whitened[:width], upper=True)
        intercept = self._mean_output - self._mean[kept] @ weight
        return Narrowed(kept, weight.float(), intercept.float())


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
    """The model's layers. Stops unless they can be narrowed one after another."""
    sites = perturbable_sites(model, "calibrate")
    cannot = f"Cannot calibrate {type(model).__name__}:"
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
    require_unpadded(model, sites, widths)
    return widths


def require_unpadded(model: Any, sites: Sequence[Site], counts: Sequence[int]) -> None:
    """Refuse to take shares of `counts`, one a layer, if they include an export's dead neurons."""
    trained = getattr(model.config, "ffn_widths", None)
    for site, count in zip(sites, counts, strict=True):
        width = trained[site.number - 1] if trained else count
        require(
            count <= width,
            f"The reference is an export whose layer {site.number} is padded with zeros beyond its "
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
        self._ordinary = vocabulary(tokenizer).ordinary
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
        length, dtype = self.scored.shape[1], dtype_of(model)
        self.ran = Refitting(length, dtype, self._counted(fit), len(scored_texts))

    def _counted(self, sequences: np.ndarray) -> int:
        # The last token is only ever a target.
        return int(self._ordinary(sequences[:, :-1]).sum())

    def _fit_sequences(self, texts: list[str], settings: Calibrate, widest: int) -> np.ndarray:
        """Enough sequences to give each of `widest` neurons `tokens_per_neuron` ordinary tokens."""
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
        """Refit `layer`, from 0, to the intact model's activations. Rising order is fastest."""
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
            mask = self._ordinary(args[0].cpu().numpy())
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
        """The errors and rises in loss of one layer, counted from 0, at each width."""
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
        """By sequence: each projection's error, that of `constant`, and the block's cosine."""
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
    """Each sequence's mean of `values` over its `counted` tokens."""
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
