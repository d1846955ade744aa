"""Build the token files and profiles that a run or an experiment needs, so that it runs offline.

geoalloc prepare data=files data.path=corpus/ size=small
geoalloc prepare experiment=paper_440m
geoalloc prepare experiment=paper_diagnostics    # fetches its models, and first gives their sizes
"""

import logging
import shutil
from dataclasses import replace

from rich.filesize import decimal

from geoalloc.cli.app import run_verb
from geoalloc.cli.verb import Verb
from geoalloc.config import Config
from geoalloc.errors import UserError, require
from geoalloc.inputs import Inputs
from geoalloc.reference.model_files import cache_entry
from geoalloc.train import check_optimiser
from geoalloc.trained_run import protocol_settings

log = logging.getLogger(__name__)


def prepare(configs: list[Config], inputs: Inputs) -> None:
    if configs[0].experiment == "paper_diagnostics":  # it trains nothing
        _fetch_references(configs, inputs)
        for config in configs:
            inputs.text(config).ensure()
        log.info("The models and the text are here; diagnose and measure can run offline.")
        return
    prepared = []
    for config in configs:
        job, widths, tokens = inputs.job(config), inputs.widths(config), inputs.tokens(config)
        check_optimiser(job)
        widths.ensure()
        if (protocol := (tokens.root, protocol_settings(job, tokens))) not in prepared:
            prepared.append(protocol)
            tokens.corpus(job)
            tokens.text.ensure()  # for train.geometry, and for measuring the finished runs
    log.info("%s holds all that is needed; training can run offline.", configs[0].root_path)


def _fetch_references(configs: list[Config], inputs: Inputs) -> None:
    """A gated model, or too small a disk, is found out before the first weights are fetched."""
    models = {model.revision + model.location: model for model in map(inputs.reference, configs)}
    if configs[0].reference.purge:
        log.warning(
            "Warning: prepare keeps what it fetches, and reference.purge deletes only a command's "
            "own downloads. To hold one model at a time, give it to diagnose and skip prepare."
        )
    kept = [replace(m, settings=replace(m.settings, purge=False)) for m in models.values()]
    refusals, total = [], 0
    for model in kept:
        try:
            model.fetch(weights=False)
            files = model.weights()
        except UserError as refusal:
            refusals.append(str(refusal))
            continue
        size = sum(source.bytes_of(names) for source, names in files)
        absent = sum(source.bytes_of(source.absent(names)) for source, names in files)
        log.info("%s: %s%s", model.label, decimal(size), "" if absent else ", already here")
        total += absent
    require(not refusals, " ".join(refusals))
    if total:
        cache = cache_entry(kept[0].location).parent
        free = shutil.disk_usage(cache).free
        log.info("Fetching %s into %s, where %s are free.", decimal(total), cache, decimal(free))
        require(
            total < free,
            f"The models need {decimal(total)}, and {cache} has {decimal(free)} free. Point "
            "HF_HOME at a larger disk, or skip prepare and give diagnose reference.purge=true.",
        )
    for model in kept:
        model.fetch()


VERB = Verb("prepare", __doc__, all_jobs=prepare)

if __name__ == "__main__":
    run_verb("prepare")
