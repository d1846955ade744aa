"""Write stored/ and expected.json with the released code, commit c1d3ad7.

    python -m tests.release.write_fixtures RELEASED_CHECKOUT

Run it only to add a fixture. A test that fails is never mended by running it on newer code.
"""

import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import torch

from tests.references import tiny_model
from tests.release import usage
from tests.release.usage import only, run

FAMILIES = ("mistral", "qwen3", "gemma3", "olmo2")  # every other run here is a llama
LEFT_OUT = ("logs", "cache", "report", "__pycache__", "*.png", "*.pdf", ".*.partial")

STATISTIC = '''\
"""A user's statistic. Its bytes name its stored values, so they must never change."""

import numpy as np


def stretch(z, h, power=1):
    return float(np.mean((np.linalg.norm(h, axis=1) / np.linalg.norm(z, axis=1)) ** power))
'''

PARTS = (
    "the a one that every",
    "old quiet small green clever naïve",
    "fox river miller lamp sparrow engine garden",
    "follows finds carries hears paints",
    "the a some",
    "stone letter bridge apple winter song",
    "today. again. slowly. twice.",
)


def write_corpus(path, documents, seed):
    draw = random.Random(seed)
    texts = [
        " ".join(draw.choice(part.split()) for _ in range(draw.randint(4, 12)) for part in PARTS)
        for _ in range(documents)
    ]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def write_inputs(folder):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    texts = write_corpus(folder / "corpus.jsonl", 200, seed=0)
    (folder / "own_statistic.py").write_text(STATISTIC)
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, 300, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="</s>")
    tokenizer.save_pretrained(folder / "reference")
    shape = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 64}
    model = tiny_model(layers=4, **shape, tie_word_embeddings=True)
    # Narrowing a wholly random model lowers its loss, which would make `calibrated` uniform.
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids[:, :64]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "reference")


def record_revisions(root):
    """The hub's answer is made up. A run's name needs a commit, and any will do."""
    from geoalloc import hub

    with patch.object(hub, "_resolve", return_value="0123456789" * 4):
        hub.revision(root, "openai-community/gpt2", "model")
        hub.revision(root, "Skylion007/openwebtext", "dataset")


def stop(folder, verb, arguments, once, lines=0):
    """Send the command a SIGTERM as soon as a file that matches `once` has so many lines."""
    with usage.start(folder, verb, *arguments) as job:
        while not any(path.read_text().count("\n") >= lines for path in folder.glob(once)):
            assert job.poll() is None
            time.sleep(0.001)
        job.terminate()
    assert job.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)


def write_stored(folder, unbroken):
    """Fill `folder`. In the copy `unbroken`, the two jobs that are stopped run to their ends."""
    from geoalloc import load_run

    write_inputs(folder)
    record_revisions(folder / "outputs")
    for verb in ("measure", "diagnose", "calibrate"):
        run(folder, verb, *usage.TOY)
    run(folder, "allocate", *usage.ALLOCATE)
    run(folder, "train", *usage.FINISHED)
    with chdir(folder):
        torch.save(load_run(only(Path(), "outputs/runs/*/topo_hyper-*/seed0")), "model.pickle")

    shutil.copytree(folder, unbroken)
    run(unbroken, "train", *usage.STOPPED)
    run(unbroken, "diagnose", *usage.SECOND_DIAGNOSIS)
    stop(folder, "train", usage.STOPPED, "outputs/runs/*/*/seed2/geometry/step-30.json")
    stop(folder, "diagnose", usage.SECOND_DIAGNOSIS, "outputs/profiles/*/unfinished-diagnose-*")


def observe(folder, unbroken):
    from geoalloc import load_run

    options = usage.group_options(folder)
    stopped = only(unbroken, "outputs/runs/*/*/seed2")
    diagnosis = only(folder, "outputs/profiles/*/unfinished-*").name.removeprefix("unfinished-")
    return {
        "defaults": {verb: usage.defaults(folder, verb) for verb in usage.verbs(folder)},
        "options": options,
        "signatures": usage.signatures(),
        "function_values": usage.function_values(),
        "measure_profile": usage.measured_profile(folder),
        "widths": usage.widths(folder, options["allocation"]),
        "folder_names": usage.folder_names(folder, options["size"]),
        "deltas": usage.deltas(folder),
        "logits": usage.logits(load_run(only(folder, "outputs/runs/*/topo_hyper-*/seed0"))),
        "unbroken_run": usage.outcome(stopped),
        "unbroken_geometry": usage.read_json(stopped / "geometry/step-60.json"),
        "unbroken_diagnosis": usage.read_json(only(unbroken, f"outputs/profiles/*/{diagnosis}")),
        "first_steps": {family: usage.first_steps(folder, family) for family in FAMILIES},
    }


def use_code_of(released):
    os.environ["PYTHONPATH"] = str(released)
    sys.path.insert(0, str(released))
    import geoalloc

    assert Path(geoalloc.__file__).is_relative_to(released)


def main(released):
    use_code_of(released)
    with tempfile.TemporaryDirectory() as scratch:
        folder, unbroken = Path(scratch, "stored"), Path(scratch, "unbroken")
        folder.mkdir()
        write_stored(folder, unbroken)
        shutil.rmtree(usage.STORED, ignore_errors=True)
        shutil.copytree(folder, usage.STORED, ignore=shutil.ignore_patterns(*LEFT_OUT))
        usage.EXPECTED.write_text(json.dumps(observe(folder, unbroken), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
