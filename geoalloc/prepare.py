"""Build the token files and profiles that a run or an experiment needs, so that it runs offline.

geoalloc prepare data=files data.path=corpus/ size=small
geoalloc prepare experiment=paper_440m
geoalloc prepare experiment=paper_diagnostics    # fetches its models, and first gives their sizes
"""

from geoalloc.cli.command import Command, run_verb
from geoalloc.config import Config
from geoalloc.inputs import Inputs, protocol_settings
from geoalloc.logs import log
from geoalloc.reference.source import fetch_all
from geoalloc.train import check_optimiser


def prepare(configs: list[Config], inputs: Inputs) -> None:
    if configs[0].experiment == "paper_diagnostics":  # it trains nothing
        fetch_all([inputs.reference(config) for config in configs])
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


def main(command: Command) -> None:
    prepare(command.configs(), command.inputs)


if __name__ == "__main__":
    run_verb("prepare")
