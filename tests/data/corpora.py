"""Small corpora, and a process that prepares one."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from geoalloc.data import checks, shards, text, tokens
from geoalloc.data.documents import PROBE, START, VALIDATION, documents
from geoalloc.logs import log_to_terminal
from tests.resolved import ensure_tokens, probe_documents, text_of
from tests.running import make_config

REPOSITORY = Path(__file__).parents[2]
TRUST = "data.trust_tokenizer=true"
WORDS = ["the", "of", "width", "layer", "naïve", "cloud", "token", "数据", "work", "a", "is", "2"]


def prose(count, seed=0, words=60):
    """Distinct documents, each of which starts with its own number."""
    generator = random.Random(seed)
    return [f"{seed}.{n} " + " ".join(generator.choices(WORDS, k=words)) for n in range(count)]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_shards(folder, texts, count):
    """Parquet shards and a card, named as OpenWebText's are."""
    import pyarrow
    from pyarrow import parquet

    (folder / "plain_text").mkdir(parents=True)
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: plain_text\n  data_files:\n  - split: train\n"
        "    path: plain_text/train-*\n  default: true\n---\n"
    )
    size = len(texts) // count
    for n in range(count):
        table = pyarrow.table({"text": texts[n * size : (n + 1) * size]})
        path = folder / "plain_text" / f"train-{n:05d}-of-{count:05d}.parquet"
        parquet.write_table(table, path, row_group_size=100)
    return folder


def word_tokenizer(folder, words, eos="</s>"):
    """A tokenizer that pads, truncates and adds a token, as downloaded ones may."""
    vocab = {word: n for n, word in enumerate(["<unk>", *words, "</s>"])}
    tokenizer = Tokenizer(models.WordLevel(vocab, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<unk> $A", None, [("<unk>", 0)])
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9, pad_token="<unk>")
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def overrides(root, path, *more, kind="files"):
    small = ["size=tiny", "size.vocab=300", "size.context=16", "train.steps=2"]
    return [f"root='{root}'", f"data={kind}", f"data.path='{path}'", *small, *more]


def config_for(root, path, *more, kind="files"):
    config = _composed(more, kind)
    return replace(config, root=str(root), data=replace(config.data, path=str(path)))


@cache
def _composed(more, kind):
    return make_config(*overrides("unset", "unset", *more, kind=kind))


def read_all(config):
    return [d.text for d in documents(text_of(config).source, config.data, START)]


def token_files(root):
    """Every file of the one token folder under `root`, by name."""
    (folder,) = (root / "tokens").iterdir()
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def decoded(corpus, pattern):
    """The documents in the token files that match `pattern`, read without `Corpus`."""
    dtype = json.loads((corpus.folder / "manifest.json").read_text())["dtype"]
    ids = np.concatenate([np.fromfile(file, dtype) for file in sorted(corpus.folder.glob(pattern))])
    assert ids[-1] == corpus.end_of_text
    pieces = np.split(ids, np.flatnonzero(ids == corpus.end_of_text)[:-1] + 1)
    tokenizer = Tokenizer.from_file(str(corpus.tokenizer_folder / "tokenizer.json"))
    return [tokenizer.decode(piece[:-1].tolist(), skip_special_tokens=False) for piece in pieces]


def shrink(set_attribute=setattr):
    """Scale shards, batches and samples down, so that kilobytes behave as gigabytes do."""
    set_attribute(shards, "MIN_SHARD_TOKENS", 2000)
    set_attribute(shards, "BATCH_CHARS_PER_CORE", 2000)
    set_attribute(text, "HELD_OUT_CHARS", {PROBE: 10_000, VALIDATION: 25_000})
    set_attribute(checks, "SAMPLE_CHARS", 20_000)
    set_attribute(tokens, "MIN_BPE_CHARS", 1)


def start(arguments, before="", env=None):
    """Prepare tokens and probes in a new process, after running the code in `before`."""
    code = f"{before}\nfrom tests.data.corpora import main\nmain()"
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments],
        cwd=REPOSITORY,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, succeeds=True):
    output, _ = process.communicate(timeout=300)
    assert (process.returncode == 0) == succeeds, output
    return output


def main():
    shrink()
    log_to_terminal()
    config = make_config(*sys.argv[1:])
    ensure_tokens(config)
    probe_documents(config)
    print("Imported:", *{"datasets", "transformers", "pyarrow", "torch"} & set(sys.modules))
