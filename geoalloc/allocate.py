"""Show a rule's FFN widths without training. It measures the reference if the rule needs that.

Example: geoalloc allocate allocation=topo_hyper size=440m
For your own model: size.layers=32 size.width=11008 size.multiple=256, or size.like=CONFIG (a
transformers config.json, its folder or a hub id). out=widths.json writes the widths to a file.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import yaml

from geoalloc.allocation.borrowed_shape import borrowed_shape
from geoalloc.allocation.measurements import Profile
from geoalloc.allocation.rules import Rule
from geoalloc.allocation.widths import Budget, share_moved, solve_schedule
from geoalloc.cli.command import Command, run_verb
from geoalloc.config import Config
from geoalloc.errors import UserError, require
from geoalloc.inputs import Inputs
from geoalloc.launch import launch
from geoalloc.model.size import Size
from geoalloc.settings import CONF
from geoalloc.store import read_json, write_json
from geoalloc.terminal import console, print_notes, print_table

FORMAT = 1
RESAMPLES = 4000
_CLOUDS = 8  # over fewer, a 95% interval holds the true width far less often
_BAR = 24  # characters, for the widest layer


def allocate(config: Config, inputs: Inputs) -> None:
    like, file = config.size.like, _output_file(config)
    size = borrowed_shape(config.size, config.root_path, config.reference.trust_remote_code)
    config = replace(config, size=size)
    allocating = inputs.widths(config)
    rule, budget, widths = allocating.rule, allocating.budget, allocating.ensure()
    columns, notes = _width_columns(widths.values), [widths.note] if widths.note else []
    notes.append(
        f"This rule moves {share_moved(widths.values):.1%} of the FFN budget, "
        f"{budget.layers} × {budget.width} neurons."
    )

    if rule.kind.curves:
        profile = inputs.profile(config).ensure()
        clouds = len(profile.clouds.dimension) if profile.clouds else 0
        if clouds >= _CLOUDS:
            intervals = width_intervals(rule, budget, profile)
            columns["95% interval"] = [f"{low} to {high}" for low, high in intervals]
            notes.append(f"The intervals are a bootstrap over {clouds} clouds.")
        else:
            notes.append(f"No interval: it needs measure.sequences={_CLOUDS} or more.")

    if file:
        content = {"allocation": rule.name, **asdict(budget), "widths": widths.values}
        write_json(file, {**content, "rule": widths.rule}, format=FORMAT)
        notes.append(f"Wrote the widths to {config.out}.")
    out = console()
    model = like or f"{size.layers} layers of mean width {size.width}"
    known = not like and _is_preset(size)
    out.print(widths.headline(size) if known else f"{widths.title}, for {model}", end="\n\n")
    print_table(out, list(columns), zip(*columns.values(), strict=True), text="")
    out.print()
    print_notes(out, notes)


def _output_file(config: Config) -> Path | None:
    """The path in `out=`, if any. Stops unless it is new, or a file that allocate wrote."""
    if not config.out:
        return None
    path = Path(config.out).expanduser()
    require(not path.is_dir(), f"out={config.out} is a folder. Name a file, such as widths.json.")
    replaceable = not path.exists()
    if path.is_file():
        with suppress(UserError):
            keys = read_json(path, format=FORMAT).keys()
            replaceable = {"allocation", "multiple", "widths"} <= keys
    require(
        replaceable, f"out={config.out} exists, and allocate did not write it. Name a new file."
    )
    return path


def _is_preset(size: Size) -> bool:
    """Whether `size` still has the dimensions of the preset that it is named after."""
    file = {path.stem: path for path in CONF.glob("size/*.yaml")}.get(size.name)
    named = yaml.safe_load(file.read_bytes())["size"] if file else {}
    return all(named.get(key) == getattr(size, key) for key in ("layers", "hidden", "width"))


def width_intervals(rule: Rule, budget: Budget, profile: Profile) -> np.ndarray:
    """A 95% interval for each width, shape (layers, 2).

    Whole clouds are resampled, so a cloud's work and dimension, in all layers, stay together.
    """
    from scipy.special import ndtr, stdtrit  # here, so that --help need not wait for SciPy

    work, dimension = _curves_by_cloud(rule, profile)
    count = len(work)
    # RandomState's stream is frozen across NumPy versions, and the default generator's is not.
    draws = np.random.RandomState(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    weights = draws / count
    widths = solve_schedule(weights @ work, weights @ dimension, budget, rule.options)
    # With 8 clouds the plain percentile interval covers under 90%. These tails widen it as
    # Student's t widens the normal interval: the expanded percentile interval.
    tail = ndtr(math.sqrt(count / (count - 1)) * stdtrit(count - 1, 0.025))
    low = np.quantile(widths, tail, axis=0, method="lower")
    high = np.quantile(widths, 1 - tail, axis=0, method="higher")
    return np.column_stack([low, high])[rule.layer_order(budget.layers)]


def _curves_by_cloud(rule: Rule, profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    """The rule's work and dimension on each cloud, both (clouds, layers)."""
    message = (
        f"The profile of {profile.model} is damaged: its clouds must repeat its work and "
        "dimension, as one list over layers for each cloud. Measure again, or remove that key."
    )
    try:
        assert rule.kind.curves and profile.clouds
        work, dimension = rule.kind.curves(rule, profile.clouds)
    except ValueError as error:
        raise UserError(message) from error
    require(
        work.shape == dimension.shape
        and work.shape[1:] == (len(profile.dimension),)
        and (np.isfinite(work + dimension) & (work >= 0) & (dimension > 0)).all(),
        message,
    )
    return work, dimension


def _width_columns(widths: Sequence[int]) -> dict[str, list[str]]:
    uniform = sum(widths) / len(widths)
    return {
        "layer": [str(layer) for layer in range(1, len(widths) + 1)],
        "width": [str(width) for width in widths],
        "": [_bar(width / max(widths)) if width else "no FFN" for width in widths],
        "× uniform": [f"{width / uniform:.2f}" for width in widths],
    }


def _bar(share: float) -> str:
    whole, eighths = divmod(max(1, round(8 * _BAR * share)), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def main(command: Command) -> None:
    launch(command, allocate)


if __name__ == "__main__":
    run_verb("allocate")
