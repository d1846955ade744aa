"""How fast preparation is beside the tokenizer alone, and how it scales with the corpus.

    python -m tools.benchmarks.preparation FOLDER [--megabytes 8] [--tokenizer ID]

FOLDER holds text files. They are repeated, each copy marked, to make the two corpora.
"""

import argparse
import multiprocessing
import resource
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

from tokenizers import Tokenizer

from geoalloc.config import Config
from geoalloc.data.documents import PROBE, START, documents
from geoalloc.data.settings import Data
from geoalloc.data.tokenizer import Encoder
from geoalloc.inputs import Inputs, job_of
from geoalloc.machine import cores
from geoalloc.model.size import Size
from geoalloc.training.settings import Train
from tools.commands import TIMEOUT


def config_for(path, root, tokenizer):
    data = Data(kind="files", path=str(path))
    train = Train(steps=1, batch_size=1, val_tokens=1024)
    return Config(root=str(root), data=data, size=Size(tokenizer=tokenizer), train=train)


def ensure_tokens(config):
    Inputs().tokens(config).corpus(job_of(config))


def all_documents(config):
    return documents(Inputs().text(config).source, config.data, START)


def write_corpus(source, path, size):
    """One text file of `size` bytes, in which no document repeats."""
    with path.open("wb") as file:
        for copy in count():
            for document in all_documents(source):
                file.write(f"{copy} {document.text}\n\n".encode())
                if file.tell() >= size:
                    return


def with_tokenizer(config):
    """Stop after the fixed cost of importing transformers and copying the tokenizer."""
    with (
        patch.object(Encoder, "__init__", side_effect=InterruptedError),
        suppress(InterruptedError),
    ):
        ensure_tokens(config)


def prepare(config):
    """Seconds, CPU seconds and peak MB, from hashing the corpus to verified token files."""
    for memo in (config.root_path / "cache" / "digests").iterdir():
        memo.unlink()
    wall, cpu = time.perf_counter(), time.process_time()
    ensure_tokens(config)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - wall, time.process_time() - cpu, peak


def tokenize(config):
    """Seconds and CPU seconds in the tokenizer's fastest batch call, on the same documents."""
    (file,) = config.root_path.glob("tokens/*/tokenizer/tokenizer.json")
    tokenizer = Tokenizer.from_file(str(file))
    texts = [document.text for document in all_documents(config) if document.side != PROBE]
    wall, cpu = time.perf_counter(), time.process_time()
    for start in range(0, len(texts), 1000):
        tokenizer.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
    return time.perf_counter() - wall, time.process_time() - cpu


def in_new_process(function, config):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, signal.alarm, (TIMEOUT,)) as process:  # ends one that hangs
        return process.submit(function, config).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--megabytes", type=float, default=8, help="of the smaller corpus")
    parser.add_argument("--tokenizer", default=Size().tokenizer)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        source = config_for(arguments.folder, Path(scratch, "source"), arguments.tokenizer)
        for size in (arguments.megabytes, 10 * arguments.megabytes):
            path = Path(scratch, f"{size}.txt")
            write_corpus(source, path, size * 1e6)
            config = config_for(path, Path(scratch, f"{size}"), arguments.tokenizer)
            in_new_process(with_tokenizer, config)
            wall, cpu, peak = in_new_process(prepare, config)
            alone, alone_cpu = in_new_process(tokenize, config)
            rows.append(
                f"| {size:g} MB | {wall:.1f} s | {alone:.1f} s | {alone / wall:.0%} "
                f"| {alone_cpu / cpu:.0%} | {peak:.0f} MB |"
            )
    print(f"{arguments.tokenizer} on {cores()} cores.\n")
    print("| Corpus | Preparation | Tokenizer alone | Speed | By CPU time | Peak memory |")
    print("| --- | --- | --- | --- | --- | --- |", *rows, sep="\n")


if __name__ == "__main__":
    main()
