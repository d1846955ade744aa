"""Write a finished run for transformers or llama.cpp, to be used without geoalloc.

Example: geoalloc export run=outputs/runs/SIZE/RULE/seed0 format=compact out=my-model
"""

import json
from pathlib import Path
from typing import Any

from geoalloc import runs
from geoalloc.cli.command import Command, run_verb
from geoalloc.errors import require
from geoalloc.exporting.card import model_card
from geoalloc.exporting.settings import ExportConfig
from geoalloc.exporting.staging import staged
from geoalloc.launch import launch
from geoalloc.store import read_object, write_text


def export(config: ExportConfig, _: object = None) -> None:
    from geoalloc.model.saving import load_run

    run, out, is_folder = runs.read_run(config.run_path), config.out_path, config.format != "gguf"
    require(run.status == "finished", f"The run in {run.folder} is {run.status}: it has no model.")
    model = load_run(run.folder)
    with staged(out, folder=is_folder) as partial:
        if is_folder:
            notes = _write_folder(run, model, partial, compact=config.format == "compact")
        else:
            notes = _write_gguf(run, model, partial)
    print(f"Exported to {config.out}", *notes, sep="\n")


def _write_folder(run: runs.Run, model: Any, folder: Path, *, compact: bool) -> list[str]:
    from geoalloc.exporting.compact import save_compact
    from geoalloc.exporting.parity import check_logits
    from geoalloc.model.padding import save_padded

    assert run.result is not None
    model.config.pad_token_id = _write_tokenizer(run, folder)
    if compact:
        save_compact(model, folder)
        notes = [_true_size(run, folder / runs.WEIGHTS), "Load it with trust_remote_code=True."]
    else:
        notes = [_padding_cost(run, save_padded(model, folder), folder)]
    notes.append(check_logits(model, folder, own_code=compact))
    if unowned := model.generation_config.suppress_tokens:
        notes.append(
            f"{len(unowned):,} rows of the vocabulary belong to no token. generation_config.json "
            "bars them through suppress_tokens, which an engine other than transformers may ignore."
        )
    write_text(folder / "README.md", model_card(run.result, notes, own_code=compact))
    return notes


def _write_tokenizer(run: runs.Run, folder: Path) -> int:
    """Write a tokenizer that can pad, and adds no token that training lacked; return its pad id."""
    from transformers import AutoTokenizer

    from geoalloc.model.saving import TOKENIZER, TOKENIZER_SETTINGS, export_tokenizer

    def update(name: str, **changes: object) -> None:
        write_text(folder / name, json.dumps(read_object(folder / name) | changes, indent=1))

    export_tokenizer(run.folder, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # `generate` continues each row from its last place, so padding must not lie there.
    update(TOKENIZER_SETTINGS, pad_token=tokenizer.pad_token, padding_side="left")
    # The user's own token files may hold start tokens. Text that we tokenised has none.
    from_text = run.identity.protocol_settings["data.kind"] != "tokens"
    if from_text and tokenizer.num_special_tokens_to_add():
        update(TOKENIZER, post_processor=None)
        update(TOKENIZER_SETTINGS, tokenizer_class="PreTrainedTokenizerFast")  # others restore it
    return int(tokenizer.pad_token_id)


def _write_gguf(run: runs.Run, model: Any, file: Path) -> list[str]:
    from geoalloc.exporting.gguf_file import save_gguf

    written = save_gguf(model, run, file)
    notes = [_true_size(run, file), f"llama.cpp runs it as {written.architecture}."]
    if extra := written.values - run.identity.parameters:
        notes.append(
            f"The file adds {extra:,} values (+{extra / run.identity.parameters:.1%}), which "
            f"change no result: {', and '.join(written.additions)}."
        )
    if unowned := model.generation_config.suppress_tokens:
        notes.append(
            f"{len(unowned):,} rows of the vocabulary belong to no token. llama.cpp does not bar "
            "them, and prints nothing if it samples one."
        )
    return notes


def _megabytes(file: Path) -> str:
    return f"{file.stat().st_size / 1e6:,.1f} MB"


def _true_size(run: runs.Run, file: Path) -> str:
    return f"{run.identity.parameters:,} trained parameters, in {_megabytes(file)}."


def _padding_cost(run: runs.Run, padded: int, folder: Path) -> str:
    trained = run.identity.parameters
    before, after = (_megabytes(each / runs.WEIGHTS) for each in (run.folder, folder))
    if padded == trained:
        return f"No FFN needs padding: {trained:,} parameters, {after}."
    return (
        f"Zeros pad each FFN to width {max(run.identity.widths)}, which takes {trained:,} "
        f"parameters to {padded:,} (+{padded / trained - 1:.1%}) and {before} to {after}. "
        "An export with format=compact keeps the trained size."
    )


SCHEMA = ExportConfig


def main(command: Command) -> None:
    launch(command, export)


if __name__ == "__main__":
    run_verb("export")
