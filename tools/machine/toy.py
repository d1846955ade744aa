"""A run of a few seconds, which the checks interrupt and then compare with an unbroken twin."""

import csv
import time
from pydoc_data.topics import topics

from safetensors.numpy import load_file

SETTINGS = (
    "size=tiny size.layers=3 size.hidden=32 size.width=64 size.context=32 size.vocab=400 "
    "train.batch_size=8 train.microbatch=8 train.val_tokens=1056 logger=csv "
    "data=files data.document_chars=1000 data.allow_overlap=true"
)


class Toy:
    """One run's settings, with its corpus and root in `folder`. Its twins are its replicates."""

    def __init__(self, folder, *settings):
        self.root, text = folder / "outputs", folder / "text.txt"
        text.write_text("\n\n".join(dict.fromkeys(topics.values())), encoding="utf-8")
        places = [f"data.path={text}", f"root={self.root}"]
        by_key = {each.partition("=")[0]: each for each in (*SETTINGS.split(), *places, *settings)}
        self.settings = list(by_key.values())

    def file(self, name, replicate=0):
        """The path of one of the run's files, or None if it has not been written."""
        suffix = f"-replicate{replicate}" if replicate else ""
        found = self.root.glob(f"runs/*/*/seed*{suffix}/{name}")
        return next((path for path in found if replicate or "-" not in path.parent.name), None)

    def curve(self, replicate=0):
        """The rows of metrics.csv, without the columns that depend on the clock."""
        columns = ("step", "lr", "train_loss", "val_loss", "final_val_loss", "grad_norm")
        with self.file("metrics.csv", replicate).open(newline="") as file:
            rows = csv.DictReader(file)
            return [{key: float(row[key]) for key in columns if row[key]} for row in rows]

    def weights(self, replicate=0):
        tensors = load_file(self.file("model.safetensors", replicate))
        return {name: tensor.tobytes() for name, tensor in tensors.items()}


def wait_for(what, condition, seconds, pause=1):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Waited {seconds} s for {what}.")
        time.sleep(pause)
