"""A model's profile: the work, dimension and residual norm of every layer, over several clouds."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from torch import nn
from tqdm import tqdm

from geoalloc.allocation.measurements import Profile, Quantities, summarise
from geoalloc.errors import UserError, require
from geoalloc.geometry.dimension import twonn
from geoalloc.geometry.pool import geometry_pool
from geoalloc.geometry.spaces import SPACES
from geoalloc.geometry.work import STATISTICS, CloudWork, cloud_work
from geoalloc.logs import warn_once
from geoalloc.probes.anatomy import unwrapped
from geoalloc.probes.capture import FURTHER, LayerStates, capture
from geoalloc.probes.running import Forward, device_of, dtype_of, is_transformers, same_random_state
from geoalloc.probes.sequences import Sample, draw_samples
from geoalloc.probes.settings import Measure, check_statistic_name
from geoalloc.probes.sites import Hints, Site, ffn_sites
from geoalloc.settings import hashed_settings
from geoalloc.store import Settings

Statistic = Callable[..., float]  # of z, h, and what `further_inputs` finds

HELD_BYTES = 2**29  # of states, beyond which no further sequence is run until they are measured


@dataclass(frozen=True)
class _Cloud:
    sequence: int
    layer: int
    states: LayerStates

    @property
    def where(self) -> str:
        return f"Layer {self.layer + 1}, sequence {self.sequence + 1}"


def measure_profile(
    model: Any,
    tokenizer: Any,
    texts: Iterable[Any],
    *,
    sequences: int = 8,
    length: int = 512,
    points: int = 256,
    epsilon: float = 1e-4,
    distinct_tokens: bool = False,
    seed: int = 0,
    statistics: Mapping[str, Statistic] | None = None,
    progress: bool = True,
    blocks: str | Iterable[nn.Module] | None = None,
    ffn: str | Sequence[str] | None = None,
    forward: Forward | None = None,
) -> dict[str, Any]:
    """Measure a live model on held-out `texts`, and return what profile.json holds.

    Each of `sequences` sequences of `length` tokens gives one cloud of `points` tokens. `epsilon`
    is Gromov-Wasserstein's entropic weight, and `distinct_tokens` keeps one token for each id.
    `statistics` maps names to further functions of (z, h), stored as `work[name]["raw"]`. One that
    also requires an argument named `block_input` or `activations` is given those states.
    The model runs on its own device and in its own dtype, and is left as it was found. `length` is
    cut to its context, if it or its `config` has an attribute such as `block_size` or
    `max_seq_len`. `progress=False` hides the bar.

    `tokenizer` may be transformers' or tiktoken's, a function from text to ids, or None if `texts`
    holds token ids. If they are not found unaided, `blocks` names the model's list of blocks, or
    holds them, and `ffn` names the FFN within a block: all its parts, or the last of its loose
    linear maps. `forward` runs the model on ids of shape (1, tokens), if `model(ids)` does not.
    If tokens are meant to see later ones, say so with `forward=model`. Without a real tokenizer,
    special tokens cannot be recognised, and are measured with the rest.
    """
    settings = Measure(sequences, length, points, epsilon, distinct_tokens, seed)
    own, model = own_statistics(statistics), as_model(model)
    hints = Hints.checked(blocks, ffn, forward)
    samples = draw_samples(model, tokenizer, texts, settings)
    sites = ffn_sites(model, hints, samples[0].ids)
    own_work = survey_statistics(
        model, samples, own, progress=progress, sites=sites, forward=forward
    )
    profile = survey(model, samples, settings, progress=progress, sites=sites, forward=forward)
    return profile.with_statistics(own_work).as_dict()


def as_model(model: Any) -> nn.Module:
    """The user's model, checked, and without the wrappers of compilation or DDP."""
    require(
        isinstance(model, nn.Module) and any(True for _ in model.parameters()),
        f"Expected a torch model with weights, not a {type(model).__name__}.",
    )
    return unwrapped(model)


def own_statistics(statistics: Mapping[str, Statistic] | None) -> dict[str, Statistic]:
    """The user's `statistics=`, checked."""
    require(isinstance(statistics or {}, Mapping), "statistics must map names to functions.")
    for name, function in (statistics or {}).items():
        check_statistic_name(name)
        require(callable(function), f"The statistic {name} must be a function of (z, h).")
    return dict(statistics or {})


def survey(
    model: Any,
    samples: Sequence[Sample],
    settings: Measure,
    *,
    progress: bool = True,
    sites: Sequence[Site] | None = None,
    forward: Forward | None = None,
) -> Profile:
    """The profile of `model` on sequences that are already drawn."""
    sites = sites or ffn_sites(model)
    dimensions, works, norms = [], [], []
    with _progress_bar(sites, samples, progress) as bar, geometry_pool() as pool:
        # The model and the pool take turns, so that each has all the cores and no more.
        for clouds in _batches(model, samples, sites, forward):
            jobs = [_submit(pool, cloud.states, settings.epsilon, bar) for cloud in clouds]
            for cloud, (dimension, work) in zip(clouds, jobs, strict=True):
                try:
                    dimensions.append(dimension.result())
                    works.append(work.result())
                except ValueError as error:
                    raise UserError(f"{cloud.where}: {error}") from error
                norms.append(np.linalg.norm(cloud.states.z.astype(np.float64), axis=1).mean())

    def by_cloud(values: Iterable[float]) -> list[list[float]]:
        return np.reshape(list(values), (len(samples), -1)).tolist()

    def by_space(field: str) -> dict[str, list[float]]:
        return {
            space: np.mean(by_cloud(getattr(work, field)[space] for work in works), axis=0).tolist()
            for space in SPACES
        }

    work_by_cloud = {
        name: {space: by_cloud(work.values[name][space] for work in works) for space in SPACES}
        for name in STATISTICS
    }
    return Profile(
        model=(is_transformers(model) and model.config.name_or_path) or type(model).__name__,
        settings=hashed_settings(settings) | what_ran(model, samples) | _measured_blocks(sites),
        gromov={field: by_space(field) for field in ("converged", "floor_share")},
        **summarise(Quantities(work_by_cloud, by_cloud(dimensions), by_cloud(norms))),
    )


def survey_statistics(
    model: Any,
    samples: Sequence[Sample],
    statistics: Mapping[str, Statistic],
    *,
    progress: bool = True,
    sites: Sequence[Site] | None = None,
    forward: Forward | None = None,
) -> dict[str, list[list[float]]]:
    """Further `statistics` on the clouds that `survey` sees, as [name][cloud][layer]."""
    if not statistics:
        return {}
    sites = sites or ffn_sites(model)
    values: dict[str, list[list[float]]] = {name: [[] for _ in samples] for name in statistics}
    asked = {name: further_inputs(function) for name, function in statistics.items()}
    with _progress_bar(sites, samples, progress) as bar, same_random_state(device_of(model)):
        for clouds in _batches(model, samples, sites, forward, set().union(*asked.values())):
            for cloud in clouds:
                for name, function in statistics.items():
                    values[name][cloud.sequence].append(_apply(name, function, asked[name], cloud))
                bar.update()
    return values


def further_inputs(function: Statistic) -> list[str]:
    """The states beyond z and h that a statistic requires by name, such as `activations`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[2:]
    except ValueError:  # compiled functions may have no signature
        return []
    named = (
        each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    )
    # An argument with a default is one of the statistic's options.
    return [each.name for each in named if each.name in FURTHER and each.default is each.empty]


def what_ran(model: Any, samples: Sequence[Sample]) -> Settings:
    """The dtype, length and cloud sizes that were really used, for a profile's settings."""
    return {
        "dtype": dtype_of(model),
        "length": len(samples[0].ids),
        "cloud_sizes": [len(sample.cloud) for sample in samples],
    }


def _measured_blocks(sites: Sequence[Site]) -> Settings:
    """If some blocks have no FFN, warn, and return the numbers of the others as `blocks`."""
    numbers, blocks = [site.number for site in sites], sites[0].blocks
    if len(numbers) == blocks:
        return {}
    others = ", ".join(str(number) for number in range(1, blocks + 1) if number not in numbers)
    warn_once(
        f"Warning: the profile has {len(numbers)} layers for {blocks} blocks. These run no FFN on "
        f"text, and so have no Z: {others}."
    )
    return {"blocks": numbers}


def _progress_bar(sites: Sequence[Site], samples: Sequence[Sample], shown: bool) -> tqdm:
    clouds = len(samples) * len(sites)
    return tqdm(total=clouds, desc="Measuring", unit="cloud", disable=not shown)


def _batches(
    model: Any,
    samples: Sequence[Sample],
    sites: Sequence[Site],
    forward: Forward | None,
    further: Collection[str] = (),
) -> Iterator[list[_Cloud]]:
    """The clouds in order, in lists of bounded size. Each list is emptied to make the next."""
    clouds: list[_Cloud] = []
    for sequence, sample in enumerate(samples):
        layers = capture(model, sample, further, sites, forward)
        clouds += (_Cloud(sequence, *layer) for layer in enumerate(layers))
        del layers
        held = sum(cloud.states.nbytes for cloud in clouds)
        if held >= HELD_BYTES or sequence == len(samples) - 1:
            yield clouds
            clouds.clear()


def _submit(
    pool: Executor, states: LayerStates, epsilon: float, bar: tqdm
) -> tuple[Future[float], Future[CloudWork]]:
    dimension = pool.submit(twonn, states.all_z)
    work = pool.submit(cloud_work, states.z, states.h, epsilon=epsilon)
    work.add_done_callback(lambda _: bar.update())
    return dimension, work


def _apply(name: str, function: Statistic, asked: Sequence[str], cloud: _Cloud) -> float:
    """The user's statistic on one cloud, checked to be one finite, non-negative number."""
    # Fresh copies, so a function that works in place changes no other value.
    z, h = cloud.states.z.astype(np.float64), cloud.states.h.astype(np.float64)
    further = {key: cloud.states.further[key].astype(np.float64) for key in asked}
    try:
        value: Any = function(z, h, **further)
    except Exception as error:
        raise UserError(
            f"{cloud.where}: the statistic {name} raised {type(error).__name__}: {error}"
        ) from error
    if getattr(value, "shape", None) == ():  # a scalar of NumPy's or torch's
        value = value.item()
    require(
        isinstance(value, Real) and 0 <= float(value) < np.inf,
        f"{cloud.where}: the statistic {name} returned {value!r:.40}. "
        "It must return one finite, non-negative number.",
    )
    return float(value)
