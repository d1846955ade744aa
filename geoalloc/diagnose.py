"""Test the method's assumptions on a reference model: sensitivity, additivity and association.

Example: python -m geoalloc.diagnose reference=smollm2_135m data=sample
"""

from geoalloc.cli.app import Verb, run
from geoalloc.commands.diagnose import diagnose

if __name__ == "__main__":
    run(Verb("diagnose", __doc__, job=diagnose))
