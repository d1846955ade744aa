"""Write a finished run for transformers or llama.cpp, to be used without geoalloc.

Example: geoalloc export run=outputs/runs/SIZE/RULE/seed0 format=compact out=my-model
"""

from geoalloc import runs
from geoalloc.cli.command import Command, run_verb
from geoalloc.exporting.settings import ExportConfig
from geoalloc.exporting.staging import staged
from geoalloc.launch import launch


def export(config: ExportConfig, _: object = None) -> None:
    from geoalloc.exporting.folder import write_folder
    from geoalloc.exporting.gguf_file import write_gguf
    from geoalloc.model.saving import load_run

    run = runs.read_run(config.run_path)
    model = load_run(run.folder)

    # Write under a temporary name, which becomes `out` only once the export is whole.
    with staged(config.out_path, folder=config.format != "gguf") as partial:
        if config.format == "gguf":
            notes = write_gguf(run, model, partial)
        else:
            notes = write_folder(run, model, partial, compact=config.format == "compact")
    print(f"Exported to {config.out}", *notes, sep="\n")


SCHEMA = ExportConfig


def main(command: Command) -> None:
    launch(command, export)


if __name__ == "__main__":
    run_verb("export")
