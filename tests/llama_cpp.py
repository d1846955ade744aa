"""The real llama.cpp, from PATH. A test that calls it skips where it is not installed."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch


def llama(program, *arguments):
    found = shutil.which(f"llama-{program}") or pytest.skip(f"needs llama-{program} on PATH")
    done = subprocess.run(
        [found, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=600
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def _text_options(model, text):
    file = model.with_suffix(".txt")
    file.write_bytes(text.encode())
    return "--model", model, "--file", file, "--no-escape"


def token_ids(model, text, *options):
    return json.loads(llama("tokenize", *_text_options(model, text), "--ids", *options))


def predictions(model, text, context, windows):
    """The windows of tokens that llama-perplexity scores, and its log-probabilities.

    It predicts from each position in a window's second half but the last. They are read from the
    file that it saves, since on a busy machine it can exit before it has printed its result.
    """
    saved = model.with_suffix(".predictions")
    sizes = "--ctx-size", context, "--batch-size", context, "--chunks", windows, "--threads", 1
    llama("perplexity", *_text_options(model, text), *sizes, "--kl-divergence-base", saved)
    with saved.open("rb") as file:
        _, vocab, windows = np.fromfile(file, "<i4", 3, offset=len("_logits_"))
        tokens = np.fromfile(file, "<i4", windows * context).reshape(windows, context)
        row = [("step", "<f4", 1), ("least", "<f4", 1), ("levels", "<u2", vocab + vocab % 2)]
        rows = np.fromfile(file, [(name, kind, (count,)) for name, kind, count in row])
    found = rows["least"] + rows["step"] * rows["levels"][:, :vocab]
    return torch.from_numpy(tokens).long(), torch.from_numpy(found).view(windows, -1, vocab)
