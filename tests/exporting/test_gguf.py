import json
import math
import random
import shutil
import unicodedata
from types import SimpleNamespace

import pytest
import torch
from gguf import GGUFReader
from tokenizers import Tokenizer

from geoalloc import load_run, runs
from geoalloc.errors import UserError
from geoalloc.export import export
from geoalloc.exporting import gguf_architectures, gguf_file
from geoalloc.exporting.settings import ExportConfig
from tests.llama_cpp import llama, predictions, token_ids
from tests.release.usage import STORED
from tests.running import geoalloc
from tests.toy_runs import Toy

UNEVEN = "allocation=manual allocation.widths=[96,64,32]"
# Nothing at its default, so that a key that llama.cpp never read would show. Muon learns to attend
# in a few steps.
ODD = "size.heads=4 size.kv_heads=2 size.rope_theta=50 size.norm_eps=1e-3 train.optimizer=muon"
CASES = {
    "adamw": ("deci", f"{UNEVEN} recipe=adamw train.steps=150 train.lr=1e-2"),
    "muon": ("qwen3next", f"{UNEVEN} {ODD} recipe=muon"),
    "muon, padded": ("qwen3next", "allocation=cosine recipe=muon size.multiple=8"),
    "muon, even": ("qwen3", f"{ODD} recipe=muon"),
    "llama, even": ("llama", ODD),
    "mistral, untied": ("deci", f"{UNEVEN} {ODD} size.family=mistral size.tied=false"),
    "mistral, windowed": ("mimo2", f"{ODD} size.family=mistral size.window=3"),
    "qwen3, tied": ("openelm", f"{UNEVEN} {ODD} size.family=qwen3"),
    "gemma3": ("gemma3", f"{ODD} size.family=gemma3 size.window=3 size.layers=7 size.tied=false"),
    "gemma3, shallow": ("gemma3", f"{ODD} size.family=gemma3 size.window=3 size.logit_cap=5"),
    "olmo2": ("olmo2", f"{ODD} size.family=olmo2"),
    "llama, no first FFN": ("deci", f"{ODD} allocation=manual allocation.widths=[0,96,96]"),
    "muon, no last FFN": ("qwen3next", "recipe=muon allocation=manual allocation.widths=[96,96,0]"),
    "qwen3, one FFN": (
        "openelm",
        "size.family=qwen3 allocation=manual allocation.widths=[0,192,0]",
    ),
}
REFUSED = {
    "mistral size.window=31": "window shorter than the context",
    "gemma3": "gemma3 takes one FFN width",
    "olmo2": "norm before the FFN",
    "gelu": "exact GELU",
}
CONTEXT, END = 32, "<|endoftext|>"
AWKWARD = (
    "The  naïve cafe\u0301's 12345 values, I'LL we've ''s\r\n\r\n\t if\u00a0any \u3000 \x0b\x1c\x85"
    "日本語のテキスト، مرحبا Привет 👩‍👩‍👧 ½²٣ \\n \x00\x7f\ufeff <|endoftext|  \n \n  x   "
)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("gguf"))


def trained(toy, settings):
    return toy.train("train.steps=40", "train.lr=2e-2", "train.init_std=0.1", *settings.split())


def as_gguf(folder, tmp_path, name="model.gguf"):
    export(ExportConfig(run=str(folder), out=str(tmp_path / name), format="gguf"))
    return tmp_path / name


def sample_text(toy):
    return "\n".join(file.read_text() for file in sorted(toy.text.iterdir())[:20])


def tokenizer_of(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@torch.no_grad()
def gaps(toy, run, file):
    """From torch to llama.cpp: the perplexity's relative change, and the largest probability's."""
    text = sample_text(toy)
    tokens, theirs = predictions(file, text, CONTEXT, windows=24)
    assert tokens.flatten().tolist() == tokenizer_of(run.folder).encode(text).ids[: 24 * CONTEXT]
    ours = load_run(run.folder)(tokens).logits.log_softmax(-1)[:, CONTEXT // 2 : -1]
    change = (ours - theirs).gather(-1, tokens[:, CONTEXT // 2 + 1 :, None]).mean().expm1()
    return abs(float(change)), float((ours.exp() - theirs.exp()).abs().max())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_torchs_perplexity(case, toy, tmp_path, capsys):
    architecture, settings = CASES[case]
    run = trained(toy, settings)
    file = as_gguf(run.folder, tmp_path)
    said = capsys.readouterr().out
    assert f"runs it as {architecture}." in said
    tensors = GGUFReader(file).tensors
    downs = [each for each in tensors if "ffn_down" in each.name and each.data.any()]
    assert [each.shape[0] for each in downs] == [
        32 * math.ceil(w / 32) for w in run.identity.widths if w
    ]
    extra = sum(each.n_elements for each in tensors) - run.identity.parameters
    assert (f"adds {extra:,} values" in said) if extra else ("adds" not in said)
    perplexity, probability = gaps(toy, run, file)
    assert perplexity < 1e-3 and probability < 1e-3


def unpermuted(draft):
    pass


def with_config(**wrong):
    def adapt(draft):
        gguf_architectures._interleaved(draft)
        vars(draft.config).update(wrong)

    return adapt


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [unpermuted, with_config(rope_parameters={"rope_theta": 50.0}), with_config(rms_norm_eps=1e-3)],
    ids=["permutation", "rope", "norm"],
)
def test_a_wrong_file_would_show_in_the_probabilities(fault, toy, tmp_path, monkeypatch):
    wrong = gguf_architectures.Architecture("deci", fault)
    monkeypatch.setattr(gguf_file, "architecture_for", lambda config: wrong)
    run = trained(toy, CASES["adamw"][1])
    assert gaps(toy, run, as_gguf(run.folder, tmp_path))[1] > 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("case", ["adamw", "muon", "muon, no last FFN"])
def test_the_file_generates_torchs_text_and_can_be_quantised(case, toy, tmp_path):
    run = trained(toy, CASES[case][1])
    file, tokenizer, prompt = as_gguf(run.folder, tmp_path), tokenizer_of(run.folder), "The class"
    ids = load_run(run.folder).generate(
        torch.tensor([tokenizer.encode(prompt).ids]), max_new_tokens=12, do_sample=False
    )
    expected = tokenizer.decode(ids[0].tolist())
    assert (
        llama("simple", "-m", file, "-n", 12, prompt).strip("\n") == expected.strip("\n") != prompt
    )
    llama("quantize", file, small := tmp_path / "small.gguf", "Q8_0", 1)
    assert small.stat().st_size < file.stat().st_size / 2
    assert gaps(toy, run, small)[0] < 1e-2


AWKWARD_WIDTHS = "size.layers=4 size.width=192 allocation=manual allocation.widths=[288,240,144,96]"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        f"{AWKWARD_WIDTHS} size.hidden=64",
        f"{AWKWARD_WIDTHS} size.hidden=256",  # the K-quants' own block
        f"{AWKWARD_WIDTHS} size.hidden=64 recipe=muon",
        f"{AWKWARD_WIDTHS} size.hidden=64 size.family=qwen3",
        "size.width=48 size.family=gemma3",
        "size.width=48 size.family=mistral size.window=3",
    ],
)
def test_widths_that_fill_no_block_can_be_quantised(settings, toy, tmp_path):
    run = trained(toy, f"{settings} train.steps=15 train.lr=3e-3 train.init_std=0.05")
    file = as_gguf(run.folder, tmp_path)
    assert max(gaps(toy, run, file)) < 1e-3
    for kind, tolerance in {"Q8_0": 0.01, "Q6_K": 0.01, "Q4_0": 0.05, "Q4_K_M": 0.05}.items():
        llama("quantize", file, small := tmp_path / f"{kind}.gguf", kind, 1)
        downs = [each for each in GGUFReader(small).tensors if "ffn_down" in each.name]
        assert {each.tensor_type.name[0] for each in downs} == {"Q"}, kind
        assert gaps(toy, run, small)[0] < tolerance, kind


@pytest.mark.slow
@pytest.mark.parametrize("family", REFUSED)
def test_a_model_that_llama_cpp_cannot_compute_is_refused(family, toy, tmp_path):
    run = trained(toy, f"{UNEVEN} train.steps=1 size.family={family}")
    with pytest.raises(UserError, match=f"{REFUSED[family]}.*format=compact"):
        as_gguf(run.folder, tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_family_without_a_mapping_is_refused():
    with pytest.raises(UserError, match=r"knows of none for novel models.*format=compact"):
        gguf_architectures.architecture_for(SimpleNamespace(model_type="novel", ffn_widths=[64]))


def awkward_text():
    """Every character of Python's Unicode below the ideographs, and jumbles of the usual traps."""
    draw = random.Random(0)
    known = [chr(code) for code in range(0x3400) if unicodedata.category(chr(code)) != "Cn"]
    traps = [*AWKWARD, *AWKWARD.split(), " the", "'s", "'re", "  ", "\n", "0", END]
    return (
        AWKWARD
        + "".join(f"a{each}'s {each}1" for each in known)
        + "".join(draw.choices(traps, k=5000))
    )


def assert_same_ids(run, file):
    tokenizer, text = tokenizer_of(run.folder), awkward_text()
    assert token_ids(file, END) == [load_run(run.folder).config.eos_token_id]
    assert token_ids(file, text) == tokenizer.encode(text).ids
    tokenizer.encode_special_tokens = True  # as in training
    assert token_ids(file, text, "--no-parse-special") == tokenizer.encode(text).ids


@pytest.mark.slow
def test_the_command_exports_a_released_run_with_the_same_ids(tmp_path):
    folder = next(STORED.glob("outputs/runs/*/topo_hyper-*/seed0"))
    geoalloc("export", f"run='{folder}'", "format=gguf", "out=model.gguf", cwd=tmp_path)
    assert str(STORED).encode() not in (tmp_path / "model.gguf").read_bytes()
    assert_same_ids(runs.read_run(folder), tmp_path / "model.gguf")


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_pretrained_tokenizer_gives_the_same_ids(name, toy, tmp_path):
    run = trained(toy, f"{UNEVEN} train.steps=1 size.vocab=50304 size.tokenizer={name}")
    assert_same_ids(run, as_gguf(run.folder, tmp_path))


@pytest.mark.slow
def test_rows_that_no_token_owns_keep_their_probability(toy, tmp_path, capsys):
    tokenizer = trained(toy, CASES["adamw"][1]).folder
    run = trained(toy, f"{UNEVEN} train.steps=2 size.vocab=501 size.tokenizer={tokenizer}")
    file = as_gguf(run.folder, tmp_path)
    assert "101 rows of the vocabulary belong to no token" in capsys.readouterr().out
    assert gaps(toy, run, file)[0] < 1e-3
    assert max(token_ids(file, "[PAD400][PAD500]")) < 400


def byte_level(**changes):
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return lambda described: described.update(pre_tokenizer=step | changes)


def word_level(described):
    vocab = described["model"]["vocab"]
    described["model"] = {"type": "WordLevel", "vocab": vocab, "unk_token": END}


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (byte_level(add_prefix_space=True), "another rule"),
        (byte_level(use_regex=False), "another rule"),
        (lambda described: described.update(pre_tokenizer=None), "another rule"),
        (lambda described: described.update(normalizer={"type": "NFC"}), "normalises.*NFC"),
        (lambda described: described["model"].update(ignore_merges=True), "ignore_merges"),
        (lambda described: described["model"].update(merges=[]), "no merges"),
        (lambda described: described["added_tokens"][0].update(lstrip=True), "lstrip"),
        (lambda described: described["added_tokens"][0].update(special=False), "before it merges"),
        (lambda described: described["model"]["vocab"].pop("ð"), "some bytes"),
        (word_level, "WordLevel"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_not_follow_is_refused(change, why, tmp_path):
    folder = next(STORED.glob("outputs/runs/*/topo_hyper-*/seed0"))
    copy = shutil.copytree(folder, tmp_path / "run")
    change(described := json.loads((copy / "tokenizer.json").read_bytes()))
    (copy / "tokenizer.json").write_text(json.dumps(described))
    with pytest.raises(UserError, match=f"would not give the ids.*{why}"):
        as_gguf(copy, tmp_path)
    assert list(tmp_path.iterdir()) == [copy]
