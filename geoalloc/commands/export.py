"""`geoalloc export`: write a run as a stock transformers folder, whole or not at all."""

import shutil
import tempfile
from pathlib import Path

from geoalloc import runs
from geoalloc.config.export import ExportConfig
from geoalloc.model.card import model_card
from geoalloc.system.errors import require
from geoalloc.system.store import write_text

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def export(config: ExportConfig, _: object = None) -> None:
    run, out = runs.read_run(config.run_path), config.out_path
    require(run.status == "finished", f"The run in {run.folder} is {run.status}: it has no model.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{out.name}.", out.parent) as scratch:
        partial = Path(scratch, "model")  # the scratch folder itself is readable by its owner only
        partial.mkdir()
        notes = _write(run, partial)
        partial.rename(out)  # fails if a file has appeared there meanwhile
    print(f"Exported to {config.out}", *notes, sep="\n")


def _write(run: runs.Run, folder: Path) -> list[str]:
    from geoalloc.model.padding import check_logits, save_padded
    from geoalloc.model.saving import load_run

    assert run.result is not None
    model = load_run(run.folder)
    for name in _TOKENIZER_FILES:
        shutil.copyfile(run.folder / name, folder / name)
    padded = save_padded(model, folder)
    notes = [_padding_cost(run, padded, folder), check_logits(model, folder)]
    if unowned := model.generation_config.suppress_tokens:
        notes.append(
            f"{len(unowned):,} rows of the vocabulary belong to no token. generation_config.json "
            "bars them through suppress_tokens, which an engine other than transformers may ignore."
        )
    write_text(folder / "README.md", model_card(run.result, notes))
    return notes


def _padding_cost(run: runs.Run, padded: int, folder: Path) -> str:
    trained = run.identity.parameters
    before, after = ((each / runs.WEIGHTS).stat().st_size / 1e6 for each in (run.folder, folder))
    if padded == trained:
        return f"No FFN needs padding: {trained:,} parameters, {after:,.1f} MB."
    return (
        f"Zeros pad each FFN to width {max(run.identity.widths)}, which takes {trained:,} "
        f"parameters to {padded:,} (+{padded / trained - 1:.1%}) and {before:,.1f} MB to "
        f"{after:,.1f} MB."
    )
