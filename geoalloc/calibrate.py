"""Fit each layer's error-width curve in a reference model, and check schedules without training.

Example: python -m geoalloc.calibrate reference=gpt2 data=sample
"""

from functools import partial

from geoalloc.cli.app import Verb, run
from geoalloc.cli.presets import named_rules
from geoalloc.commands.calibrate import calibrate

if __name__ == "__main__":
    run(Verb("calibrate", __doc__, job=partial(calibrate, presets=named_rules)))
