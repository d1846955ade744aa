"""Jobs that a verb decides on as it goes. They pass through Hydra's launcher, as a sweep's do."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from geoalloc.cli.announcing import Announcer
from geoalloc.cli.lanes import LANES
from geoalloc.cli.settings import key_of, runs_here
from geoalloc.cli.sweep import Sweep
from geoalloc.dry_run import Planned
from geoalloc.errors import require


@dataclass
class StageLauncher:
    composed: DictConfig
    task: Callable[[DictConfig], None]
    sweep: Sweep  # of every job so far, which also numbers their logs
    given: list[str]  # the user's overrides
    swept: str
    announcer: Announcer

    @property
    def local(self) -> bool:
        return runs_here(self.composed.hydra)

    def announce(self, planned: Sequence[Planned]) -> None:
        self.announcer.announce(planned, self.sweep.folder)

    def launch(self, jobs: list[list[str]]) -> list[str]:
        context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(self.composed))
        launcher = Plugins.instance().instantiate_launcher(context, self.task, self.composed)
        first, whole = len(self.sweep.jobs), [self._with(job) for job in jobs]
        self.sweep.jobs += whole
        for returned in launcher.launch(whole, first):
            _ = returned.return_value  # raises what the job did
        LANES.finish()
        require(
            self.sweep.complete() or self.sweep.summarise(),
            "Some runs did not end. Remove the cause, and run the same command again.",
        )
        return self.sweep.statuses()[first:]

    def command(self, overrides: list[str]) -> str:
        hydra = self.composed.hydra
        sources = hydra.runtime.config_sources
        words = [f"--config-dir={each.path}" for each in sources if each.provider == "command-line"]
        words += [] if self.local else ["-m"]
        words += self._with(overrides)
        own = OmegaConf.to_container(hydra.overrides.hydra)
        words += [str(each) for each in own or () if key_of(str(each)) != "hydra.mode"]
        return shlex.join(["geoalloc", "train", *words])

    def _with(self, overrides: list[str]) -> list[str]:
        """The user's settings for training, under these. The rule is the verb's alone."""
        replaced = {"allocation", "search", *map(key_of, overrides)}
        kept = [each for each in self.given if key_of(each).partition(".")[0] not in replaced]
        return [*kept, *overrides]
