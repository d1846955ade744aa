import errno
import json
import os
import re
import resource
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, GPT2Tokenizer

from geoalloc import load_run, machine
from geoalloc.data.tokenizer import train_bpe
from geoalloc.errors import UserError
from geoalloc.export import export as export_run
from geoalloc.exporting.folder import model_card
from geoalloc.exporting.settings import FORMATS, ExportConfig
from geoalloc.model.saving import load_tokenizer, write_weights
from geoalloc.model.size import FAMILIES
from tests.release.usage import STORED
from tests.resolved import ensure_profile
from tests.running import geoalloc
from tests.toy_runs import Toy

TOKENS, ROWS = 300, 400
WIDTHS = [112, 64, 16]
OWN_SETTINGS = {"mistral": ["size.window=8"], "gemma3": ["size.window=8", "size.logit_cap=2"]}
RELEASED_RUN = "outputs/runs/*/topo_hyper-*/seed0"
TEXT = "The  naïve Class's 12345 values,\n\n    if any."


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A `Toy`, and a tokenizer of GPT-2's class that leaves 100 rows of the vocabulary unowned."""
    folder = tmp_path_factory.mktemp("export")
    toy = Toy(folder)
    train_bpe([file.read_text() for file in sorted(toy.text.iterdir())[:20]], TOKENS, folder)
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    merges = [tuple(pair) for pair in bpe["merges"]]
    GPT2Tokenizer(vocab=bpe["vocab"], merges=merges).save_pretrained(folder / "tokenizer")
    return toy, folder / "tokenizer"


def trained(shop, family="llama", *overrides):
    toy, tokenizer = shop
    uneven = ["allocation=manual", f"allocation.widths={WIDTHS}", f"size.tokenizer={tokenizer}"]
    own = [f"size.family={family}", *OWN_SETTINGS.get(family, []), *overrides]
    return toy.train(*uneven, "train.steps=3", *own)


@pytest.fixture(scope="module")
def run(shop):
    return trained(shop)


def export(run_folder, out, format="auto"):
    export_run(ExportConfig(run=str(run_folder), out=str(out), format=format))
    return out


def largest_sampled(model, **settings):
    torch.manual_seed(0)
    settings = settings or {"do_sample": True, "top_k": 0, "max_new_tokens": 12}
    return int(model.generate(torch.full((8, 1), 5), **settings).max())


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3 recipe=muon size.kv_heads=1"])
def test_each_family_trains_exports_and_loads_again(shop, family, run, tmp_path, monkeypatch):
    run = run if family == "llama" else trained(shop, *family.split())
    out, compact = export(run.folder, tmp_path / "model"), load_run(run.folder)
    compact.save_pretrained(tmp_path / "saved")
    stock, again = AutoModelForCausalLM.from_pretrained(out), load_run(tmp_path / "saved")
    package = family.split()[0].replace("gelu", "arcee")
    assert type(stock).__module__.startswith(f"transformers.models.{package}.")
    assert stock.config.tie_word_embeddings == ("muon" not in family)
    assert stock.config.architectures == [type(stock).__name__]
    assert compact.num_parameters() == run.result.parameters
    tokens = torch.randint(TOKENS, (3, 32), generator=torch.Generator().manual_seed(1))
    expected = compact(tokens).logits
    torch.testing.assert_close(stock(tokens).logits, expected, atol=1e-5, rtol=0)
    assert torch.equal(again(tokens).logits, expected)
    small = export(run.folder, tmp_path / "compact", "compact")
    own = AutoModelForCausalLM.from_pretrained(small, trust_remote_code=True)
    assert type(own).__module__.startswith("transformers_modules.")
    assert own.num_parameters() == run.result.parameters
    for model in (own, load_run(small)):
        assert torch.equal(model(tokens).logits, expected)
    for model in (stock, compact, again, own):
        assert largest_sampled(model) < TOKENS
    # AutoTokenizer looks at the model's type too, and must not bring in that family's rules.
    ids = Tokenizer.from_file(str(run.folder / "tokenizer.json")).encode(TEXT).ids
    for folder in (out, small):
        assert AutoTokenizer.from_pretrained(folder)(TEXT).input_ids == ids

    monkeypatch.setattr(machine, "cores", lambda: 1)  # no pool to start
    small = ["measure.sequences=2", "measure.length=24", "measure.points=16"]
    profile = ensure_profile(shop[0].config(f"reference.source={run.folder}", *small))
    assert len(profile.dimension) == 3
    assert min(profile.work["shift"]["raw"]) > 0


def test_no_way_of_generating_emits_a_padding_id(run, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(export(run.folder, tmp_path / "model"))
    favour_padding = torch.zeros(ROWS).index_fill(0, torch.arange(TOKENS, ROWS), 50)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + favour_padding)
    assert largest_sampled(model, max_new_tokens=4, suppress_tokens=None) >= TOKENS
    for settings in ({}, {"do_sample": True, "top_p": 0.5}, {"num_beams": 3}):
        assert largest_sampled(model, max_new_tokens=4, **settings) < TOKENS
        own = GenerationConfig(max_new_tokens=4, **settings)
        assert largest_sampled(model, generation_config=own) < TOKENS


STRANGER = """
import os, re, sys
sys.modules["geoalloc"] = None
import torch
torch.manual_seed(0)
for place in sys.argv[1:]:
    os.chdir(place)
    exec(re.search("```python(.*)```", open("README.md").read(), re.DOTALL)[1])
    model.save_pretrained(f"{place}-saved")
    again = AutoModelForCausalLM.from_pretrained(f"{place}-saved", trust_remote_code=True)
    torch.save([each(torch.arange(32)[None]).logits for each in (model, again)], f"{place}.pt")
"""


@pytest.mark.slow
def test_the_cards_example_runs_where_geoalloc_cannot_be_imported(shop, run, tmp_path):
    """Two compact models in one process must each get their own modelling file."""
    gemma = trained(shop, "gemma3")
    cases = {"padded": run, "compact": run, "compact-gemma": gemma}
    for name, each in cases.items():
        export(each.folder, tmp_path / name, name.partition("-")[0])
    done = subprocess.run(
        [sys.executable, "-c", STRANGER, *(tmp_path / name for name in cases)],
        capture_output=True,
        text=True,
        env={**os.environ, "HF_MODULES_CACHE": str(tmp_path / "modules")},
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("The") and len(done.stdout.strip()) > 3 * len(cases)
    for name, each in cases.items():
        expected = load_run(each.folder)(torch.arange(32)[None]).logits
        for logits in torch.load(tmp_path / f"{name}.pt"):
            torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_compact_export_loads_with_every_head_that_a_padded_one_takes(shop, family, tmp_path):
    folder = trained(shop, family).folder
    padded, compact = (export(folder, tmp_path / each, each) for each in ("padded", "compact"))
    tokens, loaded = torch.arange(32)[None], []
    for head in ("", "ForSequenceClassification", "ForTokenClassification"):
        auto = getattr(transformers, f"AutoModel{head}")
        if type(transformers.AutoConfig.from_pretrained(padded)) not in auto._model_mapping:
            continue
        stock, lacks = auto.from_pretrained(padded, output_loading_info=True)
        own, report = auto.from_pretrained(
            compact, trust_remote_code=True, output_loading_info=True
        )
        assert isinstance(own, type(stock)) and report == lacks
        assert [layer.mlp.up_proj.out_features for layer in own.base_model.layers] == WIDTHS
        expected = load_run(folder).model(tokens).last_hidden_state
        own.save_pretrained(saved := tmp_path / f"saved{head}")
        for model in (own, auto.from_pretrained(saved, trust_remote_code=True)):
            assert torch.equal(model.base_model(tokens).last_hidden_state, expected), head
        loaded.append(head)
    assert loaded[:2] == ["", "ForSequenceClassification"]


@pytest.mark.parametrize("format", ["padded", "compact"])
@pytest.mark.parametrize("source", ["released BPE", "pretrained"])
def test_each_row_of_a_padded_batch_gives_what_it_gives_alone(source, format, run, tmp_path):
    folder = run.folder if source == "pretrained" else next(STORED.glob(RELEASED_RUN))
    out = export(folder, tmp_path / "model", format)
    tokenizer = AutoTokenizer.from_pretrained(out)
    writer, classifier = (
        auto.from_pretrained(out, trust_remote_code=True)
        for auto in (AutoModelForCausalLM, transformers.AutoModelForSequenceClassification)
    )
    texts = ["the", f"a fox{tokenizer.eos_token}finds the stone"]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    assert not batch.attention_mask.all()
    written, classes = writer.generate(**batch, max_new_tokens=4), classifier(**batch).logits
    for row, text in enumerate(texts):
        alone = tokenizer(text, return_tensors="pt")
        expected = load_run(folder)(alone.input_ids).logits[0, -1]
        torch.testing.assert_close(writer(**batch).logits[row, -1], expected, atol=1e-4, rtol=0)
        assert torch.equal(written[row, -4:], writer.generate(**alone, max_new_tokens=4)[0, -4:])
        torch.testing.assert_close(classes[row], classifier(**alone).logits[0], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PreTrainedTokenizerFast", "GPT2Tokenizer", "RobertaTokenizer"])
def test_the_tokenizer_adds_no_start_token_that_training_lacked(shop, kind, tmp_path):
    own = Tokenizer.from_file(str(shop[1] / "tokenizer.json"))
    own.add_special_tokens(["<s>", "<pad>"])
    own.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", TOKENS)])
    (folder := tmp_path / "tokenizer").mkdir()
    own.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind, **special}))
    given = AutoTokenizer.from_pretrained(folder)
    ids = given(TEXT, add_special_tokens=False).input_ids
    assert given(TEXT).input_ids[:2] == [TOKENS, ids[0]]
    out = export(trained(shop, "llama", f"size.tokenizer={folder}").folder, tmp_path / "model")
    assert AutoTokenizer.from_pretrained(out)(TEXT).input_ids == ids
    assert AutoModelForCausalLM.from_pretrained(out).config.pad_token_id == TOKENS + 1


@pytest.mark.parametrize(
    ("name", "is_gguf"), [("x.gguf", True), ("X.GGUF", True), ("x.gguf-v1.5", False)]
)
def test_the_name_of_out_chooses_the_format(run, name, is_gguf, tmp_path):
    export_run(ExportConfig(run=str(run.folder), out=str(out := tmp_path / name)))
    assert out.is_file() == is_gguf
    assert out.read_bytes()[:4] == b"GGUF" if is_gguf else (out / "model.safetensors").is_file()


def test_a_compact_export_never_loads_as_another_model(run, tmp_path):
    out = export(run.folder, tmp_path / "model", "compact")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(out)
    for file in out.iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file.name


def test_load_run_drops_no_tensor_of_a_compact_folder(run, tmp_path):
    out = export(run.folder, tmp_path / "model", "compact")
    bias = {"model.layers.0.mlp.down_proj.bias": torch.ones(32)}
    write_weights(out, dict(load_run(run.folder).named_parameters()) | bias)
    with pytest.raises(UserError, match=r"no place for: .*down_proj\.bias"):
        load_run(out)


@pytest.mark.parametrize("format", ["padded", "compact"])
@pytest.mark.parametrize("source", ["released BPE", "pretrained"])
def test_the_eos_token_is_one_id_and_the_run_is_unchanged(source, format, run, tmp_path):
    folder = run.folder if source == "pretrained" else next(STORED.glob(RELEASED_RUN))
    before = {file: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    out = export(folder, tmp_path / "model", format)
    end = json.loads((out / "config.json").read_text())["eos_token_id"]
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    AutoTokenizer.from_pretrained(out).save_pretrained(again := tmp_path / "again")
    for tokenizer in (*map(AutoTokenizer.from_pretrained, (out, again)), load_tokenizer(folder)):
        assert tokenizer(tokenizer.eos_token).input_ids == [end] == [tokenizer.eos_token_id]
        assert tokenizer(TEXT + tokenizer.eos_token + TEXT).input_ids == [*ids, end, *ids]
    assert {file: file.read_bytes() for file in before} == before


def test_the_card_gives_widths_protocol_and_cost_and_no_file_holds_a_path(run, tmp_path, capsys):
    (tmp_path / "model").mkdir()  # an empty folder will do
    out = export(run.folder, tmp_path / "model")
    card, trained_count = (out / "README.md").read_text(), run.result.parameters
    padded = AutoModelForCausalLM.from_pretrained(out).num_parameters()
    assert padded == trained_count + 3 * 32 * (3 * 112 - sum(WIDTHS))
    cost = f"{trained_count:,} parameters to {padded:,} (+{padded / trained_count - 1:.1%})"
    assert cost in card and cost in capsys.readouterr().out
    for expected in ("| 0 | 112 |", "| 2 | 16 |", "| train.steps | 3 |", run.result.protocol):
        assert expected in card
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    for file in out.iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file.name
    elsewhere = model_card(replace(run.result, rule={"reference": "/home/ada/models/mine"}), [])
    assert "| reference | mine |" in elsewhere
    with pytest.raises(UserError, match="holds no model of geoalloc's"):
        load_run(out)


def test_fine_tuning_leaves_the_padding_dead(run, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(export(run.folder, tmp_path / "model"))
    tokens = torch.arange(32)[None]
    model(tokens, labels=tokens).loss.backward()
    mlp = model.model.layers[2].mlp
    for gradient in (
        mlp.gate_proj.weight.grad,
        mlp.up_proj.weight.grad,
        mlp.down_proj.weight.grad.T,
    ):
        assert gradient[:16].any() and not gradient[16:].any()


@pytest.mark.parametrize("fault", ["wrong weights", "full disk", "a file appears"])
def test_a_failed_export_leaves_nothing_and_overwrites_nothing(run, fault, tmp_path, monkeypatch):
    out = tmp_path / "model"

    def faulty(folder, weights):
        if fault == "wrong weights":
            weights = {**weights, "model.norm.weight": weights["model.norm.weight"] * 1.01}
        write_weights(folder, weights)
        if fault == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        if fault == "a file appears":
            out.mkdir()
            (out / "README.md").write_text("mine")

    monkeypatch.setattr("geoalloc.exporting.folder.write_weights", faulty)
    with pytest.raises((UserError, OSError), match=r"logits differ|No space|not empty"):
        export(run.folder, out)
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert left == ({"model", "model/README.md"} if fault == "a file appears" else set())


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_write_that_the_kernel_refuses_leaves_nothing_and_names_the_cause(
    run, format, tmp_path, capsys
):
    # capsys keeps the output in memory, out of the limit's reach.
    whole = export(run.folder, tmp_path / "whole", format)
    size = (whole if format == "gguf" else whole / "model.safetensors").stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (1000, size // 2, size - 1):
        with pytest.raises(OSError, match=re.escape(f"File too large: '{tmp_path / 'model'}'")):
            try:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
                export(run.folder, tmp_path / "model", format)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert list(tmp_path.iterdir()) == [whole]


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        ("result.json", "is unfinished"),
        ("model.safetensors", "missing or damaged"),
        ("tokenizer.json", "missing or damaged"),
        ("config.json", "is damaged"),
        ("tokenizer_config.json", "is damaged"),
    ],
)
def test_a_damaged_run_is_refused(run, damaged, message, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "run")
    if damaged == "result.json":
        (copy / damaged).unlink()
    else:
        (copy / damaged).write_text("{")
    with pytest.raises(UserError, match=message):
        export(copy, tmp_path / "model")
    assert list(tmp_path.iterdir()) == [copy]


@pytest.mark.slow
def test_bad_folders_are_refused(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, out, message in [
        ("", "model", "Name the run"),
        (run.folder, "", "Name the folder"),
        ("typo", "model", "run=typo is not a folder"),
        (run.folder.parent, "model", "not a run folder"),
        (run.folder, run.folder, "overwrites nothing"),
        (run.folder, run.folder / "config.json", "overwrites nothing"),
        (run.folder, ".", "current folder"),
        (run.folder, "outputs", "logs"),
    ]:
        with pytest.raises(UserError, match=message):
            export(source, out)
    (tmp_path / "empty").mkdir()
    for out, format, message in [
        ("model", "onnx", "one of padded, compact, gguf"),
        ("x.gguf", "compact", "names a file, and format=compact writes a folder"),
        ("x.onnx", "auto", r"Drop the \.onnx"),
        ("x.safetensors", "auto", "names a file"),
        ("", "gguf", "Name the file"),
        ("empty", "gguf", "overwrites nothing. Name a new file"),
        (run.folder / "config.json", "gguf", "overwrites nothing"),
    ]:
        with pytest.raises(UserError, match=message):
            export(run.folder, out, format)
    (tmp_path / "empty").rmdir()
    refused = geoalloc("export", f"run={run.folder}", f"out={run.folder}", succeeds=False)
    assert refused.output.count("\n") == 1 and "overwrites nothing" in refused.output
    assert not any(tmp_path.iterdir())
