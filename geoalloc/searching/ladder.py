"""A ladder's arithmetic: its three rungs, their learning rates, and the forecast from them.

A shape found on one small model says nothing of a large one. So the choice is tested at three
sizes, its gain is stated as compute, and a straight line in ln compute carries that to the target.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from geoalloc.config import Config
from geoalloc.errors import UserError, require
from geoalloc.model.size import FAMILIES, Size
from geoalloc.searching.design import Losses, confirm
from geoalloc.searching.stored import Climbed, Forecast, Plan, Rung, Search
from geoalloc.stats.paired import ALPHA, POWER
from geoalloc.stats.power import detectable_effect
from geoalloc.stats.worth import loss_slopes, trend, worth
from geoalloc.store import Settings
from geoalloc.training.job import Job

CONFIRM_SEEDS = 12  # on the lowest rung
ASSUMED_SLOPE = -0.22  # of the loss on ln compute, in nats, before any run

_STEP, _LEAST_STEP = 4, 2.5  # from one rung's compute to the next
_STEPS = 1000  # that a rung should train for, which cuts its batch
_LEAST_TOKENS_PER_PARAMETER = 5
_RATES, _EXTENSIONS = 3, 4

Hours = Callable[[Config], float]  # of one run


def plan(target: Config, run_hours: Hours) -> Plan:
    """The tallest ladder that fits the hours. If none does, the lowest, on fewer tokens."""
    hours, ladders = target.search.hours or 0, list(_ladders(target))
    require(
        ladders,
        f"This model has no three smaller ones with heads of its size, whose FFNs still do half "
        f"its share of the work. With size.heads={target.size.heads} it is small enough to search "
        "itself: leave search.hours out.",
    )
    own = _tokens(target) / _inner_parameters(target.size)
    least = min(own, _LEAST_TOKENS_PER_PARAMETER)
    cut = np.geomspace(own, least, 20).tolist()[1:]
    for heads, ratio in [*((each, own) for each in ladders), *((ladders[-1], r) for r in cut)]:
        found = _plan(target, heads, ratio / own, run_hours)
        if (needed := found.hours) <= hours:
            return found
    raise UserError(
        f"search.hours={hours:g} is too few: in smaller models, the FFNs would do under half "
        f"their share of the target's work. search.hours={enough(needed):g} would do."
        + " More and smaller size.heads would allow cheaper models."
        * (target.size.heads < 8)
    )


def enough(hours: float) -> float:
    """Rounded up to two figures."""
    return float(f"{hours * 1.06:.2g}")


def _ladders(target: Config) -> Iterator[tuple[int, int, int]]:
    """The heads of three rungs, for each height of the top one, from the target's down."""
    sizes = {heads: _shrunk(target.size, heads) for heads in range(1, target.size.heads + 1)}
    # At the same tokens for each parameter.
    compute = {
        heads: size.flops_per_token * _inner_parameters(size)
        for heads, size in sizes.items()
        if _ffn_share(size) >= _ffn_share(target.size) / 2
    }

    def below(upper: int, choices: list[int]) -> int:
        return min(choices, key=lambda n: abs(math.log(compute[upper] / compute[n] / _STEP)))

    for top in sorted(compute)[:1:-1]:
        middle = below(top, [heads for heads in compute if min(compute) < heads < top])
        low = below(middle, [heads for heads in compute if heads < middle])
        least_step = min(compute[top] / compute[middle], compute[middle] / compute[low])
        if least_step >= _LEAST_STEP or top == target.size.heads:
            yield low, middle, top


def _shrunk(size: Size, heads: int) -> Size:
    """The target with fewer heads of the same size, and an FFN in proportion."""
    if heads == size.heads:
        return size
    scale = heads / size.heads
    # Fine enough that rounding does not flatten a shape.
    multiple = min(size.multiple, 2 ** max(0, int(math.log2(size.width * scale / 32))))
    shares = (count for count in range(1, heads + 1) if heads % count == 0)
    kv_heads = min(shares, key=lambda n: abs(math.log(n / scale / (size.kv_heads or size.heads))))
    width = multiple * max(1, round(size.width * scale / multiple))
    hidden = size.hidden // size.heads * heads
    return replace(
        size, hidden=hidden, heads=heads, kv_heads=kv_heads, width=width, multiple=multiple
    )


def _plan(target: Config, heads: Sequence[int], token_share: float, run_hours: Hours) -> Plan:
    is_target = heads[-1] == target.size.heads and token_share == 1
    search = target.search
    pairs = [search.confirm_seeds, 6, 6 if is_target else 3]
    tuning = _RATES * search.tune
    others = [tuning + (search.shapes + 1) * search.explore_seeds, tuning, 0]
    rungs = []
    for index, count in enumerate(heads):
        size, train = _shrunk(target.size, count), target.train
        tokens = _tokens(target) * token_share
        tokens *= _inner_parameters(size) / _inner_parameters(target.size)
        batch = min(train.batch_size, max(1, int(tokens / _STEPS / size.context)))
        batch = 2 ** int(math.log2(batch)) if batch < train.batch_size else batch
        steps = math.ceil(tokens / batch / size.context)
        settings: Settings = {}
        if not (is_target and index == 2):
            size = replace(size, name=f"{size.name}-rung{index + 1}")
            keys = ("name", "hidden", "heads", "kv_heads", "width", "multiple")
            settings = {f"size.{key}": getattr(size, key) for key in keys}
            settings |= {"train.batch_size": batch, "train.steps": steps}
            train = replace(train, batch_size=batch, steps=steps)
        config = replace(target, size=size, train=train)
        runs = others[index] + 2 * pairs[index]
        rung = Rung(
            settings=settings,
            parameters=size.parameters([size.width] * size.layers),
            tokens=_tokens(config),
            compute=_compute(config),
            ffn_share=_ffn_share(size),
            runs=runs,
            hours=runs * run_hours(config),
        )
        rungs.append(rung)
    share = _ffn_share(target.size)
    return Plan(rungs=rungs, pairs=pairs, target_compute=_compute(target), target_ffn_share=share)


def _tokens(config: Config) -> int:
    per_step = config.train.batch_size * config.size.context
    return (config.train.steps or math.ceil(config.train.tokens / per_step)) * per_step


def _compute(config: Config) -> float:
    return float(config.size.flops_per_token * _tokens(config))


def _inner_parameters(size: Size) -> int:
    return size.parameters([size.width] * size.layers) - size.embeddings


def tokens_per_parameter(job: Job) -> float:
    return job.budget / _inner_parameters(job.size)


def _ffn_share(size: Size) -> float:
    ffn = 6 * size.hidden * size.layers * FAMILIES[size.family].ffn_matrices * size.width
    return ffn / size.flops_per_token


def best_rate(start: float, losses: Callable[[list[float]], Losses]) -> tuple[float, float]:
    """The best rate tried, and the minimum of the parabola in log rate through it and its two
    neighbours. The rates lie a factor of 2 apart, and extend while the best is at an end."""
    powers = [-1, 0, 1]
    for _ in range(_EXTENSIONS + 1):
        rates = [_short(start * 2**power) for power in powers]
        found = [math.inf if loss is None else loss for loss in losses(rates)]
        best = int(np.argmin(found))  # the lowest rate, if all diverged
        if 0 < best < len(rates) - 1:
            left, middle, right = found[best - 1 : best + 2]
            bend = left - 2 * middle + right
            shift = (left - right) / (2 * bend) if 0 < bend < math.inf else 0
            return rates[best], _short(rates[best] * 2**shift)
        powers = [powers[0] - 1, *powers] if best == 0 else [*powers, powers[-1] + 1]
    raise UserError(
        f"Of the rates from {rates[0]:g} to {rates[-1]:g}, the best is at an end. Set train.lr "
        f"{'below' if best == 0 else 'above'} {rates[best]:g}, and search again."
    )


def top_rate(rungs: Sequence[Rung], low: float, middle: float) -> float:
    """The line through the lower rungs' log rates, from half of the middle one's to all of it."""
    first, second, third = (math.log(rung.parameters) for rung in rungs)
    rate = middle * (middle / low) ** ((third - second) / (second - first))
    return _short(min(max(rate, middle / 2), middle))


def _short(rate: float) -> float:
    return float(f"{rate:.3g}")  # as a spreadsheet shows it


def climbed(
    rung: Rung, rate: float, widths: list[int], seeds: list[int], chosen: Losses, uniform: Losses
) -> Climbed:
    pairs = zip(chosen, uniform, strict=True)
    deltas = [None if own is None or base is None else own - base for own, base in pairs]
    finite = [loss for loss in uniform if loss is not None]
    mean = float(np.mean(finite)) if finite else None
    return Climbed(
        **vars(rung), lr=rate, widths=widths, seeds=seeds, uniform_loss=mean, deltas=deltas
    )


def ruled_out(search: Search, explored: Sequence[Losses]) -> float | None:
    """The largest gain in nats that the choice may have, or else any shape that lost to uniform."""
    bounds = [confirm(each, explored[0]).t_low for each in explored[1:]]
    known = [low for low in (bounds if search.is_uniform else [search.t_low]) if low is not None]
    return max(0, -min(known)) if known else None


def forecast(ladder: Plan, rungs: list[Climbed], widths: list[int]) -> Forecast:
    """The verdict on `widths`, from the pairs of all three rungs."""
    unresolved = Forecast(verdict="unresolved", target_widths=widths, rungs=rungs)
    if any(None in rung.deltas for rung in rungs):
        return unresolved
    compute = [rung.compute for rung in rungs]
    deltas = [np.array(rung.deltas) for rung in rungs]
    slopes = loss_slopes(compute, np.array([rung.uniform_loss for rung in rungs]))
    worths = [worth(*each) for each in zip(deltas, slopes, strict=True)]
    rungs = [replace(rung, **_named(own)) for rung, own in zip(rungs, worths, strict=True)]
    line = trend(compute, deltas, slopes)
    if np.isnan(slopes).any() or not line:
        return replace(unresolved, rungs=rungs)
    at_target = worths[-1] if ladder.reaches_target else line.forecast(ladder.target_compute)
    verdict: Literal["use", "fades", "unresolved"]
    verdict = "use" if at_target.low > 0 else "fades" if line.slope.high < 0 else "unresolved"
    return Forecast(verdict=verdict, target_widths=widths, rungs=rungs, **_named(at_target))


def _named(interval: Sequence[float]) -> Settings:
    values = (value if math.isfinite(value) else None for value in interval)
    return dict(zip(("worth", "worth_low", "worth_high"), values, strict=True))


def smallest_worth(ladder: Plan, sd: float, slope: float = ASSUMED_SLOPE) -> float:
    """The least steady worth that both the lowest rung and the forecast confirm 80% of the time.

    `sd` is that of a pair's difference, in nats.
    """
    from scipy.special import stdtrit

    if ladder.reaches_target:
        at_target = detectable_effect(sd, ladder.pairs[-1])
    else:
        x = np.repeat([math.log(rung.compute) for rung in ladder.rungs], ladder.pairs)
        lever = (math.log(ladder.target_compute) - x.mean()) ** 2 / (len(x) * x.var())
        quantiles = stdtrit(len(x) - 2, 1 - ALPHA / 2) + stdtrit(len(x) - 2, POWER)
        at_target = quantiles * sd * math.sqrt(1 / len(x) + lever)
    return math.expm1(max(at_target, detectable_effect(sd, ladder.pairs[0])) / -slope)


def hours_to_settle(target: Config, found: Forecast, run_hours: Hours) -> float | None:
    """The hours of the first taller ladder that would confirm the forecast, were it true."""
    if not found.worth or found.worth < 0:
        return None
    rungs = found.rungs
    squares = sum(len(rung.deltas) * np.var(np.array(rung.deltas)) for rung in rungs)
    sd = math.sqrt(squares / sum(len(rung.deltas) - 1 for rung in rungs))
    losses = np.array([rung.uniform_loss for rung in rungs])
    slope = loss_slopes([rung.compute for rung in rungs], losses)[-1]
    for heads in reversed(list(_ladders(target))):
        taller = _plan(target, heads, 1, run_hours)
        is_taller = taller.rungs[-1].compute > rungs[-1].compute
        if is_taller and smallest_worth(taller, sd, slope) <= found.worth:
            return taller.hours
    return None
