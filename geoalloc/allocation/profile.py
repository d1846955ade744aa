"""profile.json: what was measured in each layer of a model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from geoalloc.system.errors import UserError, require
from geoalloc.system.store import read_json, write_json

FORMAT = 1


class Profile(TypedDict):
    """Every list runs over layers, unnormalised."""

    format: int
    model: str  # a label
    revision: str | None
    text: str | None
    settings: dict[str, Any]
    work: dict[str, dict[str, list[float]]]  # [statistic][space]
    dimension: list[float]
    residual_norm: list[float]
    # These two hold `work`, `dimension` and `residual_norm` again. In `clouds` each list over
    # layers is one such list per cloud. One cloud gives no standard error, so that is None.
    clouds: NotRequired[dict[str, Any]]
    standard_error: NotRequired[dict[str, Any] | None]
    gromov: NotRequired[dict[str, dict[str, list[float]]]]  # converged, floor_share: [space]


def summarise(clouds: Mapping[str, Any]) -> dict[str, Any]:
    """The means and standard errors of per-cloud values, as the keys of a profile."""

    def over_clouds(node: Any, reduce: Callable[[np.ndarray], np.ndarray]) -> Any:
        if isinstance(node, Mapping):
            return {key: over_clouds(value, reduce) for key, value in node.items()}
        return reduce(np.asarray(node, dtype=np.float64)).tolist()

    count = len(clouds["dimension"])
    errors = (
        over_clouds(clouds, lambda values: values.std(axis=0, ddof=1) / np.sqrt(count))
        if count > 1
        else None
    )
    means = over_clouds(clouds, lambda values: values.mean(axis=0))
    return {**means, "standard_error": errors, "clouds": dict(clouds)}


def write_profile(path: Path, profile: Profile) -> None:
    write_json(path, profile, format=FORMAT)


def read_profile(path: Path) -> Profile:
    payload = read_json(path, format=FORMAT)
    try:
        curves = {"dimension": payload["dimension"], "residual_norm": payload["residual_norm"]}
        for statistic, spaces in payload["work"].items():
            curves |= {f"work.{statistic}.{space}": curve for space, curve in spaces.items()}
        arrays = {name: np.asarray(curve, dtype=np.float64) for name, curve in curves.items()}
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is not a profile: it needs work[statistic][space], dimension and "
            f"residual_norm, each a list of numbers ({type(error).__name__}: {error})."
        ) from error
    layers = arrays["dimension"].size
    for name, values in arrays.items():
        require(
            layers and values.shape == (layers,) and (np.isfinite(values) & (values >= 0)).all(),
            f"{path}: {name} must hold one finite, non-negative number for each layer.",
        )
    unlabelled: dict[str, Any] = {
        "model": path.stem,
        "revision": None,
        "text": None,
        "settings": {},
    }
    return cast(Profile, unlabelled | payload)
