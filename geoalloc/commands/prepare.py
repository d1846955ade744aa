"""`geoalloc prepare`: build all that some jobs need, so that they can run without a network."""

import logging

from geoalloc.artefacts.inputs import Inputs
from geoalloc.artefacts.run import protocol_settings
from geoalloc.commands.train import check_optimiser
from geoalloc.config.root import Config

log = logging.getLogger(__name__)


def prepare(configs: list[Config], inputs: Inputs) -> None:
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
