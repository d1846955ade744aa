"""Write a finished run for transformers or llama.cpp, to be used without geoalloc.

Example: geoalloc export run=outputs/runs/SIZE/RULE/seed0 format=compact out=my-model
"""

from geoalloc.cli.app import Verb, run
from geoalloc.commands.export import export
from geoalloc.config.export import ExportConfig

if __name__ == "__main__":
    run(Verb("export", __doc__, job=export, schema=ExportConfig))
