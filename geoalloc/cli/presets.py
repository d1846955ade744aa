"""Allocation rules by name, for a verb that takes several at once."""

from collections.abc import Sequence

from hydra import compose
from hydra.core.global_hydra import GlobalHydra

from geoalloc.cli.settings import checked
from geoalloc.config.allocation import Allocation
from geoalloc.config.root import Config
from geoalloc.system.errors import require


def named_rules(key: str, names: Sequence[str]) -> list[Allocation]:
    """What `allocation=NAME` gives for each name in the setting `key`. Call it inside a job."""
    options = GlobalHydra.instance().config_loader().get_group_options("allocation")
    for name in names:
        require(name in options, f"Each of {key} must be one of {', '.join(options)}: not {name}.")
    return [checked(compose("config", [f"allocation={name}"]), Config).allocation for name in names]
