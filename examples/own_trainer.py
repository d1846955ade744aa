"""Drive `geoalloc search table=` with a plain transformers loop, from an empty table to a verdict.

    python examples/own_trainer.py text.txt runs.csv size.like=my/config.json train.tokens=20B \
        search.hours=168

Replace `train` with your own. This one trains a Llama on bytes, so it needs no tokenizer.
"""

import copy
import csv
import math
import subprocess
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def train(row: dict[str, str], text: torch.Tensor) -> float:
    """The final validation loss. Within a seed, only the FFNs may differ between two rows."""
    seed, batch, context = (int(row[key]) for key in ("seed", "train.batch_size", "size.context"))
    config = LlamaConfig(
        vocab_size=int(row["size.vocab"]),
        hidden_size=int(row["size.hidden"]),
        num_hidden_layers=int(row["size.layers"]),
        num_attention_heads=int(row["size.heads"]),
        num_key_value_heads=int(row["size.kv_heads"]),
        tie_word_embeddings=row["size.tied"] == "1",
        intermediate_size=1,
    )
    torch.manual_seed(seed)
    model = LlamaForCausalLM(config)
    for block, width in zip(model.model.layers, row["widths"].split(), strict=True):
        own = copy.copy(config)
        own.intermediate_size = int(width)
        block.mlp = type(block.mlp)(own)
        for weight in block.mlp.parameters():
            torch.nn.init.normal_(weight, std=config.initializer_range)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device)

    windows = text.unfold(0, context, context)
    validation, training = windows.tensor_split([min(1000, len(windows) // 10)])
    steps, order = (
        int(row["train.tokens"]) // (batch * context),
        torch.Generator().manual_seed(seed),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=float(row["train.lr"]))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        return model(rows.long().to(device), labels=rows.long().to(device)).loss

    for _ in range(steps):
        loss_of(training[torch.randint(len(training), (batch,), generator=order)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        total = sum(len(rows) * loss_of(rows).item() for rows in validation.split(batch))
    return total / len(validation)


def main(text_file: str, table: str, *settings: str) -> None:
    text = torch.frombuffer(bytearray(Path(text_file).read_bytes()), dtype=torch.uint8)
    search = [sys.executable, "-m", "geoalloc.search", f"table={table}", *settings]
    while True:
        subprocess.run(search, check=True)  # adds the rows that it needs, or gives its verdict
        rows = list(csv.DictReader(Path(table).read_text().splitlines()))
        waiting = [row for row in rows if not row["val_loss"]]
        if not waiting:
            return
        for row in waiting:
            loss = train(row, text)
            row["val_loss"] = str(loss) if math.isfinite(loss) else "diverged"
            with (new := Path(f"{table}.new")).open("w", newline="") as file:
                writer = csv.DictWriter(file, list(rows[0]))
                writer.writeheader()
                writer.writerows(rows)
            new.replace(table)  # whole, so that an interruption loses one run at most


if __name__ == "__main__":
    main(*sys.argv[1:])
