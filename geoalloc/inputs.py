"""Settings become typed inputs here, for the code that trains and measures.

Files are listed and hashed, and revisions pinned, once for a whole command. So all the jobs of a
sweep mean the same corpus, tokenizer, reference and code, whatever happens to them meanwhile.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from geoalloc import hub, runs
from geoalloc.allocation.measurements import read_profile
from geoalloc.allocation.rules import Rule, resolve_rule, statistic_of
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget
from geoalloc.config import Config
from geoalloc.data.documents import Source
from geoalloc.data.settings import Data
from geoalloc.data.sources import own_marker, resolve_source
from geoalloc.data.text import Text
from geoalloc.data.tokenizer import META, character_ids, pin_tokenizer
from geoalloc.data.tokens import Tokens
from geoalloc.errors import UserError, require
from geoalloc.geometry.work import ON_DEMAND, STATISTICS
from geoalloc.model.size import OWN_BPE
from geoalloc.reference.calibration import Calibrating
from geoalloc.reference.profile import GivenProfile, MeasuredProfile
from geoalloc.reference.settings import Reference
from geoalloc.reference.source import ReferenceModel, is_profile_file, pin_reference
from geoalloc.settings import hashed_settings
from geoalloc.store import Settings, T, artefact_folder, file_digest, fingerprint
from geoalloc.training.job import Job
from geoalloc.training.settings import asked_precision
from geoalloc.user_code import UserFunction, pin_function
from geoalloc.widths import Allocating, Widths

RECIPE = 1  # raise it when a correction changes what a run computes


def job_of(config: Config, pin: Callable[..., UserFunction] = pin_function) -> Job:
    train = config.train.effective()
    own = pin("train.optimizer", {"_target_": train.optimizer}) if train.own_optimizer else None
    parts = (config.size, train, config.trainer, config.seed, config.replicate)
    entries = config.measure.statistics if train.geometry else {}
    statistics = {name: pin(f"measure.statistics.{name}", each) for name, each in entries.items()}
    rest = (config.logger, config.measure, asdict(config), own)
    return Job(config.root_path, *parts, *rest, statistics=statistics)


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


def name_run(job: Job, tokens: Tokens, widths: Widths) -> runs.Run:
    """A run is named by its protocol, its widths and its seed."""
    settings = protocol_settings(job, tokens)
    # Even widths are the same run under any scaling, so every variant has one partner.
    scaled = job.train.width_scaling != "none" and len(set(widths.values)) > 1
    scaling = {runs.WIDTH_SCALING: job.train.width_scaling} if scaled else {}
    identity = runs.Identity(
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
    return runs.locate(job.root, identity)


class Inputs:
    """Its methods build nothing and import no torch. At most they ask the hub for a revision."""

    def __init__(self) -> None:
        self._resolved: dict[str, Any] = {}
        # The rules of the sweep in hand, so that a job can allow for the widest of them.
        self.sweep_rules: list[Allocation] = []

    def share(self, configs: Iterable[Config]) -> None:
        self.sweep_rules = list({repr(c.allocation): c.allocation for c in configs}.values())

    def _once(self, resolve: Callable[..., T], *arguments: object) -> T:
        key = f"{resolve.__name__}{arguments!r}"
        if key not in self._resolved:
            self._resolved[key] = resolve(*arguments)
        return self._resolved[key]

    def job(self, config: Config) -> Job:
        return job_of(config, partial(self._once, pin_function))

    def source(self, root: Path, data: Data, markers: Sequence[str]) -> Source:
        # How the documents are split has no bearing on what they are.
        usual = Data()
        read = replace(
            data,
            seed=0,
            max_tokens=None,
            validation_share=usual.validation_share,
            probe_share=usual.probe_share,
        )
        return self._once(resolve_source, read, root, markers)

    def text(self, config: Config) -> Text:
        root, data, size = config.root_path, config.data, config.size
        source = self.source(root, data, self._once(own_marker, Path(size.tokenizer).expanduser()))
        require(
            not source.validation or data.validation_share == Data().validation_share,
            f"data.validation_share has no effect, since {data.path} holds a validation set. "
            "Remove it, or set data.path= to the training files alone.",
        )
        if not source.tokenised:
            return Text(root, data, source)
        _require_their_tokenizer(source, size.tokenizer)
        return Text(root, data, source, self._once(pin_tokenizer, root, size.tokenizer, size.vocab))

    def tokens(self, config: Config) -> Tokens:
        root, size, text = config.root_path, config.size, self.text(config)
        # The last window needs one token beyond those that the budget predicts from.
        limit = self.job(config).budget + 1 if text.source.streamed else None
        if config.data.max_tokens is not None:
            limit = int(config.data.max_tokens)
        if text.source.validation and text.source.validation.tokenised:
            _require_their_tokenizer(text.source.validation, size.tokenizer)
        tokenizer = self._once(pin_tokenizer, root, size.tokenizer, size.vocab)
        return Tokens(text, tokenizer, size.vocab, limit)

    def reference(self, config: Config) -> ReferenceModel:
        devices, on_cpu = config.trainer["devices"], config.trainer["accelerator"] == "cpu"
        card = None if on_cpu else devices[0] if isinstance(devices, list) else 0
        asked = config.reference
        named = Reference(asked.source, asked.revision, merge_adapter=asked.merge_adapter)
        model = self._once(pin_reference, config.root_path, named)
        return replace(model, settings=config.reference, card=card)

    def measured_profile(self, config: Config, *rules: Allocation) -> MeasuredProfile:
        """For work that needs the reference's weights. It serves the config's rule and `rules`."""
        reference = self.reference(config)
        statistics = {
            name: self._once(pin_function, f"measure.statistics.{name}", entry)
            for name, entry in config.measure.statistics.items()
        }
        read = [statistic_of(rule) for rule in (config.allocation, *rules)]
        on_demand = [name for name in ON_DEMAND if name in read]
        return MeasuredProfile(self.text(config), reference, config.measure, statistics, on_demand)

    def profile(self, config: Config, *rules: Allocation) -> GivenProfile | MeasuredProfile:
        if not is_profile_file(config.reference):
            return self.measured_profile(config, *rules)
        source = config.reference.source
        given = self._once(_given_profile, config.root_path, Path(source).expanduser())
        for name in config.measure.statistics:
            require(
                name in given.profile.work,
                f"measure.statistics.{name} needs the model itself, and reference.source={source} "
                "is only its profile.",
            )
        # `measure.*` may be meant for the model in training.
        given.require_as_asked(config.reference, None if config.train.geometry else config.measure)
        return given

    def calibration(self, config: Config, *rules: Allocation) -> Calibrating:
        return Calibrating(self.measured_profile(config, *rules), config.calibrate)

    def rule(self, config: Config) -> Rule:
        return self._once(resolve_rule, config.allocation)

    def widths(self, config: Config) -> Allocating:
        rule, size = self.rule(config), config.size
        budget = Budget(size.layers, size.width, size.multiple)
        budget.floor(rule.options.floor)  # a fault here must not wait for a download
        known = [*STATISTICS, *ON_DEMAND, *config.measure.statistics]
        require(
            rule.options.statistic in (None, *known) or is_profile_file(config.reference),
            f"allocation.statistic must be one of {', '.join(known)}, not "
            f"{rule.options.statistic!r}. Your own statistics go under measure.statistics.",
        )
        resolve = self.calibration if rule.needs == "calibration" else self.profile
        return Allocating(rule, budget, resolve(config) if rule.needs else None)

    def run(self, config: Config) -> runs.Run:
        """The run that `config` asks for, named as far as is possible offline and unmeasured."""
        job, name, widths = self.job(config), self.rule(config).name, None
        settings: Settings = {"train.steps": job.steps}
        with hub.recorded_only():
            with suppress(hub.NotRecorded):
                widths = self.widths(config).find()
            try:
                tokens = self.tokens(config)
            except hub.NotRecorded:
                protocol = ""
            else:
                if widths:
                    return name_run(job, tokens, widths)
                protocol = fingerprint(settings := protocol_settings(job, tokens))
        place = (job.size.name, job.seed, job.replicate)
        return runs.locate(job.root, runs.Identity(name, "", {}, *place, [], 0, protocol, settings))

    def pin(self, config: Config) -> None:
        """Resolve now what a job on another machine would resolve later. Faults wait for it."""
        for resolve in (self.job, self.tokens, self.widths, self.profile):
            with suppress(UserError, hub.NotRecorded), hub.recorded_only():
                resolve(config)


def _require_their_tokenizer(source: Source, name: str) -> None:
    for folder in sorted({file.path.parent for file in source.files}):
        ids = character_ids(folder)
        require(
            not ids or ids == character_ids(Path(name).expanduser()),
            f"{folder / META} says that the ids beside it stand for {len(ids or ())} characters, "
            f"so size.tokenizer={name} did not write them. Set size.tokenizer={folder} to use "
            "those characters, or remove that file if it is left from other data.",
        )
        require(
            name != OWN_BPE or not (folder / "tokenizer.json").exists(),
            f"Token files need the tokenizer that wrote them. Set size.tokenizer={folder}.",
        )
    require(
        name != OWN_BPE,
        f"Token files need the tokenizer that wrote them, and size.tokenizer={OWN_BPE} would learn "
        "a new one. Set size.tokenizer= to its hub id or folder, and size.vocab= to fit it. For "
        "GPT-2's, that is size.tokenizer=openai-community/gpt2 size.vocab=50304.",
    )


def _given_profile(root: Path, file: Path) -> GivenProfile:
    profile = read_profile(file)
    folder = artefact_folder(root / "profiles", profile.model, fingerprint({"": file_digest(file)}))
    return GivenProfile(folder, {"Profile": file}, profile)
