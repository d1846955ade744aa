"""Geometry-guided FFN width allocation. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from geoalloc.allocation.solver import optimal_widths
    from geoalloc.allocation.widths import schedule
    from geoalloc.geometry.dimension import twonn
    from geoalloc.geometry.work import layer_work
    from geoalloc.model.saving import load_run
    from geoalloc.probes.survey import measure_profile
    from geoalloc.reporting.sheets import load_results
    from geoalloc.training.geometry import GeometryCallback

__all__ = [
    "GeometryCallback",
    "layer_work",
    "load_results",
    "load_run",
    "measure_profile",
    "optimal_widths",
    "schedule",
    "twonn",
]

_HOMES = {
    "GeometryCallback": "training.geometry",
    "layer_work": "geometry.work",
    "load_results": "reporting.sheets",
    "load_run": "model.saving",
    "measure_profile": "probes.survey",
    "optimal_widths": "allocation.solver",
    "schedule": "allocation.widths",
    "twonn": "geometry.dimension",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'geoalloc' has no attribute {name!r}")
    return getattr(import_module(f"geoalloc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
