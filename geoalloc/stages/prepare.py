"""Build all that some jobs need from the network, so that they can run without it."""

import logging
from dataclasses import asdict

from geoalloc.config.root import Config
from geoalloc.stages.plan import protocol_settings
from geoalloc.stages.text import probe_documents
from geoalloc.stages.tokens import ensure_tokens
from geoalloc.stages.widths import ensure_widths
from geoalloc.system.store import fingerprint

log = logging.getLogger(__name__)


def prepare(configs: list[Config]) -> None:
    seen = set()
    for config in configs:
        job = fingerprint(asdict(config) | {"seed": 0, "replicate": 0})
        if job not in seen:
            seen.add(job)
            ensure_widths(config)
        protocol = fingerprint(protocol_settings(config))
        if protocol not in seen:
            seen.add(protocol)
            ensure_tokens(config)
            probe_documents(config)  # for train.geometry, and for measuring the finished runs
    log.info("%s holds all that is needed; training can run offline.", configs[0].root_path)
