"""A Lightning callback that follows a model's geometry while it trains."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from transformers import PreTrainedModel

from geoalloc.allocation.measurements import FORMAT, Profile
from geoalloc.errors import UserError, require
from geoalloc.probes.anatomy import stacks
from geoalloc.probes.capture import require_further
from geoalloc.probes.running import Forward, device_of, same_random_state
from geoalloc.probes.sequences import Sample, documents_of, draw_samples
from geoalloc.probes.settings import Measure
from geoalloc.probes.sites import Hints, ffn_sites, modules_named
from geoalloc.probes.survey import (
    Statistic,
    as_model,
    further_inputs,
    own_statistics,
    survey,
    survey_statistics,
)
from geoalloc.store import write_json

log = logging.getLogger(__name__)

Curves = dict[str, list[float]]  # by name, such as topo_hyper, a value for each layer

CHART_CURVES = 8  # measurements in one chart at most, spread evenly from the first to the latest


class GeometryCallback(Callback):
    """Measure the model every `every_n_steps` optimizer steps, and at the end of training.

    The same sequences of the held-out `texts` serve every measurement. Each is written as a
    profile to `folder/geometry/step-N.json`, and logged to any `WandbLogger`. `folder` defaults to
    the trainer's log folder, and `model` to the one model in the LightningModule.
    The other options are those of `measure_profile`. Training computes exactly what it would
    without the callback.

    For each curve NAME, such as `topo_hyper` or `dimension`, W&B gets `geometry/NAME` (the curve at
    up to eight steps), `geometry_mean/NAME` and `geometry_drift/NAME`. The file also holds `step`,
    `drift` and `drift_since`. Earlier curves are kept in the checkpoint, for drift after a resume.
    Drift is the root mean square difference from the first curve, with both scaled to a mean of 1.

    Measuring may leave a NaN in a buffer of over 2²⁰ elements, or in state outside the model that
    only a hook or an installed library writes to: reset those in `forward`. A model that cannot be
    read stops training before its first step, and a later failure loses only that measurement.
    DDP works. FSDP, DeepSpeed and model parallelism are refused.
    """

    def __init__(
        self,
        tokenizer: Any,
        texts: Iterable[Any],
        *,
        every_n_steps: int,
        folder: str | Path | None = None,
        model: Any = None,
        sequences: int = 8,
        length: int = 512,
        points: int = 256,
        epsilon: float = 1e-4,
        distinct_tokens: bool = False,
        seed: int = 0,
        statistics: Mapping[str, Statistic] | None = None,
        blocks: str | Iterable[nn.Module] | None = None,
        ffn: str | Sequence[str] | None = None,
        forward: Forward | None = None,
    ) -> None:
        require(every_n_steps >= 1, f"every_n_steps must be at least 1, not {every_n_steps}.")
        self._settings = Measure(sequences, length, points, epsilon, distinct_tokens, seed)
        self._tokenizer = tokenizer
        self._texts = documents_of(texts)
        self._statistics = own_statistics(statistics)
        self._hints = Hints.checked(blocks, ffn, forward)
        self._every = every_n_steps
        self._folder = folder
        self._model = model
        self._samples: list[Sample] = []
        self._history: dict[int, Curves] = {}
        self._last_tried = 0
        self._failed: set[int] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"format": 1, "history": dict(self._history)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = dict(state_dict["history"])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Every rank comes here: they then fail together, and `log_dir` is a collective call.
        require(
            not isinstance(
                trainer.strategy, FSDPStrategy | DeepSpeedStrategy | ModelParallelStrategy
            ),
            "GeometryCallback needs the whole model on one rank. Use a single device or DDP.",
        )
        folder = self._folder or trainer.log_dir or trainer.default_root_dir
        self._destination = Path(folder) / "geometry"
        model = _find_model(pl_module, self._hints) if self._model is None else self._model
        model = self._measured = as_model(model)
        path = self._hints.blocks  # which may start from the LightningModule
        if isinstance(path, str) and not modules_named(model, path):
            for blocks in modules_named(pl_module, path)[:1]:
                self._hints = replace(self._hints, blocks=[*blocks.children()])
        with same_random_state(device_of(model)):  # a tokenizer may sample
            self._samples = draw_samples(model, self._tokenizer, self._texts, self._settings)
        sites = ffn_sites(model, self._hints, self._samples[0].ids)
        for function in self._statistics.values():
            require_further(sites, further_inputs(function))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        start = self._last_tried = trainer.global_step
        self._history = {step: curves for step, curves in self._history.items() if step <= start}
        self._failed.clear()
        # A checkpoint can be written just before the measurement of its own step.
        if start and start % self._every == 0:
            self._measure(trainer)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        # `global_step` stands still while gradients accumulate, and skips with several optimizers.
        if trainer.global_step // self._every > self._last_tried // self._every:
            self._measure(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure(trainer)

    def _measure(self, trainer: Trainer) -> None:
        step = self._last_tried = trainer.global_step
        if not trainer.is_global_zero or step in self._history or step in self._failed:
            return
        try:
            profile = self._profile()
        except Exception as error:  # a bad cloud, a lack of memory or a killed worker
            self._failed.add(step)
            reason = error if isinstance(error, UserError) else repr(error)
            log.warning("No geometry at step %d, and training goes on. %s", step, reason)
            return
        curves = self._history[step] = _curves(profile)
        first = min(self._history)
        drift = {name: _drift(*_ends(self._history, name)) for name in curves}
        named = replace(profile, model=f"{profile.model} at step {step}")
        content = {**vars(named), "step": step, "drift": drift, "drift_since": first}
        write_json(self._destination / f"step-{step}.json", content, format=FORMAT)
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_metrics(_wandb_metrics(self._history, drift), step=step)

    def _profile(self) -> Profile:
        model, samples, forward = self._measured, self._samples, self._hints.forward
        # Found afresh: while an FFN's weights are still zero, a wrong layout can pass its check.
        sites = ffn_sites(model, self._hints, samples[0].ids)
        own = survey_statistics(
            model, samples, self._statistics, progress=False, sites=sites, forward=forward
        )
        plain = survey(model, samples, self._settings, progress=False, sites=sites, forward=forward)
        return plain.with_statistics(own)


def _find_model(module: LightningModule, hints: Hints) -> nn.Module:
    """Its one transformers model, else the child with its blocks and embeddings, else itself."""
    if hints.forward is not None:  # which may call any part of it
        return module
    models = {name: m for name, m in module.named_modules() if isinstance(m, PreTrainedModel)}
    outermost = [
        name for name in models if not any(name.startswith(f"{other}.") for other in models)
    ]
    inside = {part for name in outermost for part in models[name].modules()}
    plain = {
        name: child
        for name, child in module.named_children()
        if _embeddings(child) and stacks(child) and inside.isdisjoint(child.modules())
    }
    names = [*outermost, *plain]
    require(
        len(names) < 2,
        f"{type(module).__name__} holds {len(names)} models {names}. "
        "Pass the one to measure as GeometryCallback(..., model=).",
    )
    if outermost:
        return models[outermost[0]]
    callable_ones = (each for each in plain.values() if not isinstance(each, nn.ModuleDict))
    return next((m for m in callable_ones if _embeddings(m) == _embeddings(module)), module)


def _embeddings(owner: nn.Module) -> set[nn.Module]:
    return {each for each in owner.modules() if isinstance(each, nn.Embedding)}


def _curves(profile: Profile) -> Curves:
    work = {
        f"{statistic}_{space}": curve
        for statistic, spaces in profile.work.items()
        for space, curve in spaces.items()
    }
    return work | {"dimension": profile.dimension, "residual_norm": profile.residual_norm}


def _ends(history: Mapping[int, Curves], name: str) -> tuple[list[float], list[float]]:
    """Its first curve and its latest. A statistic may have been added on a resume."""
    steps = _steps_with(history, name)
    return history[steps[0]][name], history[steps[-1]][name]


def _steps_with(history: Mapping[int, Curves], name: str) -> list[int]:
    return sorted(step for step, curves in history.items() if name in curves)


def _drift(first: list[float], now: list[float]) -> float:
    """How far a curve's shape has moved: the RMS difference over layers, each at unit mean."""
    before, after = (np.asarray(curve) / (np.mean(curve) or 1.0) for curve in (first, now))
    return float(np.sqrt(np.mean((after - before) ** 2)))


def _wandb_metrics(history: Mapping[int, Curves], drift: Mapping[str, float]) -> dict[str, Any]:
    import wandb

    metrics: dict[str, Any] = {}
    for name, curve in history[max(history)].items():
        steps = _steps_with(history, name)
        spread = np.unique(np.linspace(0, len(steps) - 1, CHART_CURVES, dtype=int))
        shown = [steps[index] for index in spread]
        metrics[f"geometry_mean/{name}"] = float(np.mean(curve))
        metrics[f"geometry_drift/{name}"] = drift[name]
        metrics[f"geometry/{name}"] = wandb.plot.line_series(
            xs=[layer / len(curve) for layer in range(1, len(curve) + 1)],
            ys=[history[step][name] for step in shown],
            keys=[f"step {step}" for step in shown],
            title=name,
            xname="relative depth",
        )
    return metrics
