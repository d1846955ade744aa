import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import geoalloc
from geoalloc import runs
from geoalloc.training.module import PairedTraining
from geoalloc.training.optimisers import learning_rate
from geoalloc.training.record import check_rows
from tests.decoders import decoder
from tests.resolved import ensure_tokens
from tests.toy_runs import metric_rows, repeatable


@pytest.mark.slow
def test_the_loop_is_the_textbook_one(toy):
    run, config = toy.train("allocation=cosine", "seed=3"), toy.config()
    corpus = ensure_tokens(config)
    model = decoder(run.identity.widths, seed=3, size=config.size, std=0.02)
    norms = [weight for name, weight in model.named_parameters() if "norm" in name]
    others = [weight for name, weight in model.named_parameters() if "norm" not in name]
    groups = [{"params": others, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    assert max(row["grad_norm"] for row in metric_rows(run)) > 1  # so clipping is tested
    for step, row in enumerate(metric_rows(run)):
        rows = torch.from_numpy(corpus.training_rows(3, step, 8))
        loss = model(rows, labels=rows).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(config.train.lr, step + 1, 10, config.train)
        optimizer.step()
        optimizer.zero_grad()
        assert row["train_loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert row["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    held_out = torch.from_numpy(corpus.validation_rows())
    expected = model(held_out, labels=held_out).loss.item()
    assert run.result.val_loss == pytest.approx(expected, abs=1e-5)
    assert (run.result.steps, run.result.tokens) == (10, 10 * 8 * 32)
    assert run.result.val_tokens == 1056
    assert run.result.parameters == sum(weight.numel() for weight in model.parameters())


@pytest.mark.slow
def test_the_loss_falls_on_real_text(toy):
    run = toy.train("train.steps=300", "train.batch_size=32", "train.microbatch=32")
    checks = [row["val_loss"] for row in metric_rows(run) if row["val_loss"] is not None]
    assert len(checks) == 10
    # A model that ignored the context could not beat the entropy of the held-out tokens.
    counts = np.unique(ensure_tokens(toy.config()).validation_rows()[:, 1:], return_counts=True)[1]
    entropy = -sum(share * math.log(share) for share in counts / counts.sum())
    assert run.result.val_loss < entropy < checks[0] < math.log(400)


@pytest.mark.slow
def test_rules_see_the_same_batches_within_a_seed(toy, monkeypatch):
    seen, step = [], PairedTraining.training_step
    monkeypatch.setattr(
        PairedTraining, "training_step", lambda self, rows: seen.append(rows) or step(self, rows)
    )
    for overrides in (["allocation=uniform"], ["allocation=cosine"], ["seed=1"]):
        toy.train(*overrides)
    uniform, cosine, other_seed = torch.stack(seen).split(10)
    assert torch.equal(uniform, cosine)
    assert not torch.equal(uniform, other_seed)


@pytest.mark.slow
def test_a_replicate_has_its_own_folder_and_the_same_bits(toy):
    first, again = toy.train(), toy.train("replicate=1")
    assert (first.folder.name, again.folder.name) == ("seed0", "seed0-replicate1")
    assert repeatable(first) == repeatable(again)
    assert first.result.weights_sha256 == again.result.weights_sha256


@pytest.mark.slow
def test_the_microbatch_changes_neither_training_nor_validation(toy):
    whole, uneven = toy.train(), toy.train("replicate=1", "train.microbatch=3")
    for row, other in zip(repeatable(whole), repeatable(uneven), strict=True):
        assert row == pytest.approx(other, rel=1e-5)


@pytest.mark.slow
def test_validation_does_not_depend_on_the_batch_size(toy):
    losses = [
        toy.train("train.lr=1e-30", f"train.batch_size={n}", f"train.microbatch={n}").result
        for n in (1, 5, 64)
    ]
    assert [result.val_loss for result in losses] == pytest.approx(
        [losses[0].val_loss] * 3, abs=1e-7
    )


@pytest.mark.slow
def test_checks_read_a_fixed_part_and_the_endpoint_reads_all(toy):
    overrides = ("size.context=8", "train.val_tokens=2000")
    run, rows = toy.train(*overrides), ensure_tokens(toy.config(*overrides)).validation_rows()
    model, last = geoalloc.load_run(run.folder), metric_rows(run)[-1]
    assert len(check_rows(rows)) < len(rows)
    for found, windows in ((last["val_loss"], check_rows(rows)), (run.result.val_loss, rows)):
        windows = torch.from_numpy(windows)
        assert found == pytest.approx(model(windows, labels=windows).loss.item(), abs=1e-5)
    assert last["final_val_loss"] == run.result.val_loss


@pytest.mark.slow
def test_bfloat16_keeps_float32_weights_and_is_recorded(toy):
    full, mixed = toy.train(), toy.train("trainer.precision=bf16-mixed")
    assert (full.result.precision, mixed.result.precision) == ("32-true", "bf16-mixed")
    assert 0 < abs(full.result.val_loss - mixed.result.val_loss) < 0.01
    assert {w.dtype for w in load_file(mixed.folder / runs.WEIGHTS).values()} == {torch.float32}


@pytest.mark.slow
def test_a_non_finite_loss_ends_the_run_as_diverged(toy):
    run = toy.train("train.lr=1e30", "train.checkpoint_minutes=0")
    assert (run.outcome, run.result.val_loss) == ("diverged", None)
    assert run.result.steps == len(metric_rows(run)) < 10
    with pytest.raises(ValueError, match="diverged"):
        geoalloc.load_run(run.folder)


@pytest.mark.slow
def test_a_finished_run_keeps_its_optimizer_only_if_asked(toy):
    dropped = toy.train("train.checkpoint_minutes=0")
    assert (dropped.folder / runs.WEIGHTS).exists()
    assert not (dropped.folder / runs.CHECKPOINT).exists()
    kept = toy.train("replicate=1", "train.keep_optimizer=true")
    checkpoint = torch.load(kept.folder / runs.CHECKPOINT, weights_only=True)
    assert checkpoint["optimizer_states"][0]["state"][0]["step"] == 10

    (kept.folder / runs.RESULT).unlink()  # as if killed just before it was written
    again = toy.train("replicate=1", "train.keep_optimizer=true")
    assert again.result.weights_sha256 == dropped.result.weights_sha256
    assert repeatable(again) == repeatable(dropped)


@pytest.mark.slow
def test_the_run_folder_alone_loads_the_model(toy, tmp_path):
    run = toy.train("allocation=cosine")
    moved = shutil.move(run.folder, tmp_path / "elsewhere")
    shutil.rmtree(toy.root)
    model, tokenizer = geoalloc.load_run(moved), AutoTokenizer.from_pretrained(moved)
    assert [block.mlp.up_proj.out_features for block in model.model.layers] == [96, 64, 32]
    assert model.config.eos_token_id == tokenizer.eos_token_id
    tokens = tokenizer("A class defines", return_tensors="pt").input_ids

    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(geoalloc.load_run(tmp_path / "saved")(tokens).logits, model(tokens).logits)


@pytest.mark.slow
def test_load_run_names_what_is_wrong(toy, tmp_path):
    with pytest.raises(ValueError, match="holds no model"):
        geoalloc.load_run(tmp_path)
    folder = toy.train().folder
    geoalloc.load_run(folder).save_pretrained(saved := tmp_path / "saved")
    kept = {name: w for name, w in load_file(saved / runs.WEIGHTS).items() if "0.mlp" not in name}
    save_file(kept, saved / runs.WEIGHTS)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj\.weight is missing"):
        geoalloc.load_run(saved)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"geoalloc_format": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        geoalloc.load_run(folder)
    weights = bytearray((folder / runs.WEIGHTS).read_bytes())
    weights[-5] ^= 1
    (folder / runs.WEIGHTS).write_bytes(weights)
    with pytest.raises(ValueError, match=r"model\.safetensors is missing or damaged"):
        geoalloc.load_run(folder)


@pytest.mark.slow
def test_measuring_during_training_changes_no_bit(toy):
    small = ("measure.sequences=2", "measure.points=24", "train.geometry_every=4")
    plain, measured = toy.train(), toy.train("replicate=1", "train.geometry=true", *small)
    assert repeatable(plain) == repeatable(measured)
    steps = sorted(int(path.stem[5:]) for path in measured.folder.glob("geometry/step-*.json"))
    assert steps == [4, 8, 10]


def test_a_finished_run_whose_files_disagree_gives_no_loss(toy):
    path = toy.train().folder / runs.RESULT
    path.write_text(json.dumps(json.loads(path.read_text()) | {"val_loss": 1.0}))
    with pytest.raises(ValueError, match=r"disagree: result\.json has val_loss 1\.0"):
        toy.train()
