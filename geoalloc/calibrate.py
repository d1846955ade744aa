"""Fit each layer's error-width curve in a reference model, and check schedules without training.

Example: python -m geoalloc.calibrate reference=gpt2 data=sample
"""

from geoalloc.cli.app import Verb, run
from geoalloc.cli.presets import named_rules
from geoalloc.config.root import Config
from geoalloc.stages.calibrate import show_calibration


def calibrate(config: Config) -> None:
    show_calibration(config, named_rules("calibrate.rules", config.calibrate.rules))


if __name__ == "__main__":
    run(Verb("calibrate", __doc__, job=calibrate))
