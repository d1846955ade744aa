"""`runs/SIZE-PROTOCOL/RULE-FP/seedN/`: one trained model, and where its training stands."""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from filelock import Timeout
from omegaconf import OmegaConf

from geoalloc import runs
from geoalloc.artefact import Artefact
from geoalloc.data.corpus import Corpus
from geoalloc.data.tokens import Tokens
from geoalloc.reference.profile import load_statistic
from geoalloc.settings import hashed_settings
from geoalloc.store import Settings, fingerprint, is_locked, slug, write_json, write_text
from geoalloc.training.job import Job
from geoalloc.training.progress import HALT, lock_key, write_halt
from geoalloc.training.settings import asked_precision
from geoalloc.widths import Widths

if TYPE_CHECKING:
    from geoalloc.training.hardware import Hardware

log = logging.getLogger(__name__)

RECIPE = 1  # raise it when a correction changes what a run computes


def protocol_settings(job: Job, tokens: Tokens) -> Settings:
    """All that a fair comparison holds fixed."""
    own = job.own_optimizer
    return {
        "recipe": RECIPE,
        **tokens.settings,
        "data.max_tokens": tokens.limit,
        **{f"size.{key}": value for key, value in hashed_settings(job.size).items()},
        **{f"train.{key}": value for key, value in hashed_settings(job.train).items()},
        **({"train.optimizer.source": fingerprint(own.identity)} if own else {}),
        "train.steps": job.steps,
        "trainer.precision": asked_precision(job.trainer),
    }


class TrainedRun(Artefact[runs.Run]):
    def __init__(self, job: Job, tokens: Tokens, widths: Widths) -> None:
        self.job, self.tokens, self.widths = job, tokens, widths
        settings = protocol_settings(job, tokens)
        # Even widths are the same run under any scaling, so every variant has one partner.
        scaled = job.train.width_scaling != "none" and len(set(widths.values)) > 1
        scaling = {runs.WIDTH_SCALING: job.train.width_scaling} if scaled else {}
        self.identity = runs.Identity(
            allocation=widths.name,
            variant=runs.variant_of(widths.values, scaling),
            rule=widths.rule | scaling,
            size=job.size.name,
            seed=job.seed,
            replicate=job.replicate,
            widths=widths.values,
            parameters=job.size.parameters(widths.values),
            protocol=fingerprint(settings),
            protocol_settings=settings,
        )
        place = f"{self.identity.protocol}/{self.identity.subfolder}"
        super().__init__(job.root, lock_key(self.identity), f"runs/*-{place}/**/*")

    @property
    def path(self) -> Path:
        return runs.folder_of(self.root, self.identity)

    def find(self) -> runs.Run | None:
        if not (self.path / runs.RESULT).exists():
            return None
        run = runs.read_run(self.path)
        self.identity.require_own(run.folder / runs.RESULT, run.identity.place)
        return run

    def status(self) -> str:
        """finished, diverged, running, resumable or new."""
        if run := self.find():
            return run.status
        if not self.path.exists():
            return "new"
        if is_locked(self.root, self.key):
            return "running"
        return "resumable" if (self.path / runs.CHECKPOINT).exists() else "new"

    def forget_halt(self) -> None:
        (self.path / HALT).unlink(missing_ok=True)

    def note_halt(self, status: Literal["failed", "stopped"], reason: str) -> None:
        """Unless it has ended, or another process has it. A full disk must not hide the cause."""
        with suppress(Timeout, OSError), self.building(wait=False):
            if not (self.path / runs.RESULT).exists():
                write_halt(self.path, self.identity, status, reason)

    def build(self, corpus: Corpus, hardware: "Hardware") -> None:
        note_new_protocol(self.root, self.identity.size, self.identity.protocol_settings)
        folder = self.path
        resumes = (folder / runs.CHECKPOINT).exists()
        earlier = (runs.precision_so_far(folder) or "") if resumes else ""
        used = dict.fromkeys(filter(None, [*earlier.split(" + "), hardware.precision]))
        begun = vars(self.identity) | {"precision": " + ".join(used)}  # for a partner's live Δ
        write_json(folder / runs.RUN, begun, format=runs.FORMAT)
        self.forget_halt()  # of another process, since this one set out
        settings = {"format": runs.FORMAT, **self.job.command}
        write_text(folder / runs.SETTINGS, OmegaConf.to_yaml(settings))
        verb = "Resuming" if resumes else "Training"
        compiled = ", compiled (the first step is slow)" if hardware.compile else ""
        log.info(
            f"{verb} {folder}: {self.job.steps:,} steps of {self.job.tokens_per_step:,} tokens on "
            f"{hardware.name}, {hardware.precision}{compiled}."
        )
        self.fit(corpus, hardware)

    def fit(self, corpus: Corpus, hardware: "Hardware") -> None:
        from geoalloc.training.fit import fit

        callbacks = [self._geometry(corpus)] if self.job.train.geometry else []
        fit(self.job, self.identity, self.path, corpus, hardware, callbacks)

    def _geometry(self, corpus: Corpus) -> Any:
        from transformers import AutoTokenizer

        from geoalloc.training.geometry import GeometryCallback

        return GeometryCallback(
            AutoTokenizer.from_pretrained(corpus.tokenizer_folder),
            self.tokens.text.ensure(),
            every_n_steps=self.job.train.geometry_every or math.ceil(self.job.steps / 4),
            folder=self.path,
            statistics={name: load_statistic(each) for name, each in self.job.statistics.items()},
            **hashed_settings(self.job.measure),
        )


def note_new_protocol(root: Path, size: str, settings: Settings) -> None:
    """If these settings open a protocol beside others of their size, say how they differ."""
    protocol = fingerprint(settings)
    if any(map(runs.is_run, root.glob(f"runs/*-{protocol}/*/seed*"))):
        return
    for folder in sorted(root.glob(f"runs/{slug(size)}-{'?' * len(protocol)}")):
        example = next(filter(runs.is_run, sorted(folder.glob("*/seed*"))), None)
        if example:
            old = runs.read_run(example).identity.protocol_settings
            changes = ", ".join(
                f"{key}={settings.get(key, 'default')} (there {old.get(key, 'default')})"
                for key in sorted(old.keys() | settings.keys())
                if old.get(key) != settings.get(key)
            )
            log.info("New protocol %s, not paired with %s: %s.", protocol, folder.name, changes)
