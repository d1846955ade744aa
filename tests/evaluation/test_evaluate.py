import json
import math
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from geoalloc.errors import UserError
from geoalloc.evaluate import evaluate
from geoalloc.evaluation.settings import EvaluateConfig, ScoredData
from geoalloc.evaluation.text import count_bytes
from geoalloc.inputs import Inputs
from geoalloc.model.saving import load_run
from geoalloc.report import report as write_report
from geoalloc.reporting.settings import Filters, ReportConfig
from geoalloc.reporting.sheets import load_results
from geoalloc.runs import find_runs
from geoalloc.store import file_digest
from tests.data.corpora import prose, write_jsonl
from tests.data.loopback_hub import loopback_hub
from tests.reporting.sweeps import read_sheet, write_run
from tests.running import geoalloc
from tests.toy_runs import Toy

pytestmark = pytest.mark.slow

TEXT = "Some ünïcode — and <|endoftext|> as text. " + "The quick brown fox jumps over the dog. " * 6
QUESTIONS = [
    {"question": f"The value {number} is", "choices": [" an object", " zq xj"], "answer": answer}
    for number, answer in enumerate([0, 0, 1, 0, 0])
]
TASK = """
task: quiz
dataset_path: json
dataset_kwargs: {{data_files: {{test: {folder}/quiz.jsonl}}, cache_dir: {folder}/cache}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
target_delimiter: ""
metric_list:
  - {{metric: acc, aggregation: mean, higher_is_better: true}}
  - {{metric: brier_score, aggregation: brier_score, higher_is_better: false}}
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("trained"), "data.allow_overlap=false")
    for rule in ("uniform", "cosine"):
        for seed in (0, 1):
            toy.train(f"allocation={rule}", f"seed={seed}", "size.multiple=8")
    return toy


@pytest.fixture
def root(trained, tmp_path):
    return shutil.copytree(trained.root, tmp_path / "outputs")


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "fox.txt").write_text(TEXT.strip(), encoding="utf-8")
    return path


@pytest.fixture
def quiz(tmp_path):
    pytest.importorskip("lm_eval")
    (folder := tmp_path / "tasks").mkdir()
    (folder / "quiz.jsonl").write_text("".join(json.dumps(each) + "\n" for each in QUESTIONS))
    (folder / "quiz.yaml").write_text(TASK.format(folder=folder))
    return folder / "quiz.yaml"


def score(root, path=None, tokens=None, data=None, **settings):
    source = {"kind": "files", "path": str(path)} if path else {}
    data = ScoredData(**source | (data or {}), max_tokens=tokens)
    evaluate(EvaluateConfig(str(root), data=data, **{"device": "cpu"} | settings), Inputs())
    return load_results(root)


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (file_digest(path), path.stat().st_mtime_ns) for path in files}


def tokenizer_of(run):
    tokenizer = Tokenizer.from_file(str(run.folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return tokenizer


def test_its_own_validation_text_gives_val_loss_and_the_runs_stay_as_they_are(root, caplog):
    before = digests(root / "runs")
    results = score(root)
    assert list(results.validation) == pytest.approx(list(results.val_loss), abs=1e-6)
    assert digests(root / "runs") == before
    assert "Scoring 4 of 4 runs, on cpu" in caplog.text


def test_so_does_a_copy_of_the_validation_documents(root, tmp_path):
    _, *documents = next(root.glob("text/*/validation.jsonl")).read_bytes().splitlines(True)
    (copy := tmp_path / "held.jsonl").write_bytes(b"".join(documents))
    results = score(root, copy, tokens=find_runs(root)[0].result.val_tokens)
    assert list(results.held) == pytest.approx(list(results.val_loss), abs=1e-6)


def test_so_does_the_users_own_validation_file(trained, tmp_path, text):
    run = trained.train(f"data.validation_path={text}", f"root={tmp_path / 'own'}")
    score(tmp_path / "own")
    (found,) = score(tmp_path / "own", text, tokens=run.result.val_tokens).itertuples()
    assert (found.fox, found.validation) == pytest.approx((found.val_loss,) * 2, abs=1e-6)


def test_so_do_token_files_but_only_for_runs_of_one_tokenizer(root, trained, tmp_path):
    (files := tmp_path / "ids").mkdir()
    made = next(root.glob("tokens/*"))
    shutil.copy(made / "train-00000.bin", files / "train.bin")
    shutil.copy(made / "validation.bin", files / "val.bin")
    own = ("data=tokens", f"data.path={files}", f"size.tokenizer={made / 'tokenizer'}")
    trained.train(*own, f"root={root}")
    score(root)
    data = ScoredData("tokens", str(files / "val.bin"), max_tokens=1056)
    evaluate(config := EvaluateConfig(str(root), "ids", data, device="cpu"), Inputs())
    results = load_results(root)
    for column in (results.ids, results.validation):
        assert list(column) == pytest.approx(list(results.val_loss), abs=1e-6)
    trained.train("size.vocab=300", f"root={root}")
    with pytest.raises(UserError, match="suits one tokenizer"):
        evaluate(config, Inputs())


@pytest.mark.parametrize("held", ["val.bin", "test.bin"])
def test_a_folder_of_several_splits_is_not_taken_for_its_training_tokens(root, tmp_path, held):
    (files := tmp_path / "ids").mkdir()
    for name in ("train.bin", held):
        shutil.copy(next(root.glob("tokens/*/validation.bin")), files / name)
    with pytest.raises(UserError, match="holds several splits"):
        evaluate(EvaluateConfig(str(root), data=ScoredData("tokens", str(files))), Inputs())


def test_nor_is_a_saved_dataset_taken_for_its_training_text(root, tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_dict({"text": [f"{name} {TEXT}"]}) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(saved := tmp_path / "saved")
    with pytest.raises(UserError, match="holds several splits"):
        score(root, saved)
    assert score(root, saved / "test", name="held").held.notna().all()


@pytest.mark.parametrize("name", ["{}.txt", "wiki.{}.txt", "{}/part-0.txt"])
def test_nor_is_text_of_several_splits_scored_as_one(root, tmp_path, name):
    for split in ("train", "test"):
        (file := tmp_path / "wiki" / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{split} {TEXT}")
    for path in (tmp_path / "wiki", tmp_path / "wiki/**/*.txt"):
        with pytest.raises(UserError, match=f"holds several splits.* such as {file}"):
            score(root, path)
    assert score(root, file, name="held").held.notna().all()


def test_a_token_that_opens_each_document_has_no_bytes(root):
    run = find_runs(root)[0]
    tokenizer = tokenizer_of(run)
    tokenizer.add_special_tokens(["<|begin_of_text|>"])
    tokenizer.save(str(run.folder / "tokenizer.json"))
    ids = [tokenizer.token_to_id("<|begin_of_text|>"), *tokenizer.encode(TEXT).ids]
    assert count_bytes(np.array(ids * 3), run.folder, 0) == 3 * len(TEXT.encode())


def test_all_of_a_text_is_scored_as_stock_transformers_would(root, text):
    results = score(root, text, microbatch=3).set_index("folder")
    for run in find_runs(root):
        model, tokenizer = load_run(run.folder), tokenizer_of(run)
        ids = [*tokenizer.encode(TEXT.strip()).ids, model.config.eos_token_id]
        assert (len(ids) - 1) % 32, "the text should end in a part of a window"
        rows = [torch.tensor([ids[at : at + 33]]) for at in range(0, len(ids) - 1, 32)]
        nats = sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
        size = len(TEXT.strip().encode()) - len(tokenizer.id_to_token(ids[0]))
        found = results.loc[str(run.folder)]
        assert found["fox"] == found["fox.loss"] == pytest.approx(nats / (len(ids) - 1), abs=1e-5)
        assert found["fox.bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


def test_each_run_reads_the_text_with_its_own_tokenizer(root, trained, text):
    trained.train("size.vocab=300", f"root={root}")
    score(root, text, only=Filters(seed="0", allocation="uniform"))
    counts = [json.loads(p.read_text())["counts"] for p in root.glob("evaluations/*/*/*/*.json")]
    assert len({each["tokens"] for each in counts}) == 2
    assert len({each["bytes"] for each in counts}) == 1


def test_a_run_is_scored_once_but_again_when_it_is_trained_again(root, trained, text, caplog):
    assert list(score(root, text, only=Filters(seed="0")).fox.isna()) == [False, True] * 2
    first = digests(root / "evaluations")
    old = score(root, text).fox
    assert "Scoring 2 of 4 runs" in caplog.text
    assert first.items() <= digests(root / "evaluations").items()
    # Other weights in its place, as another card or version would give.
    run, other = find_runs(root)[:2]
    shutil.copy(other.folder / "model.safetensors", run.folder)
    result = json.loads((run.folder / "result.json").read_text())
    result["weights_sha256"] = other.result.weights_sha256
    (run.folder / "result.json").write_text(json.dumps(result))
    assert list(load_results(root).fox.isna()) == [True, False, False, False]
    assert list(score(root, text).fox) == [old[1], *old[1:]]


def test_a_name_never_takes_other_text_or_settings(root, text, tmp_path):
    score(root, text, name="mine", only=Filters(seed="0"))
    before = digests(root / "evaluations")
    with pytest.raises(UserError, match=r"data.max_tokens=50 \(there 5000000\)"):
        score(root, text, name="mine", tokens=50)
    with pytest.raises(UserError, match=r"precision=bf16-mixed \(there auto\)"):
        score(root, text, name="mine", precision="bf16-mixed")
    with pytest.raises(UserError, match="kind=speed"):
        score(root, name="mine", speed=True)
    moved = shutil.copy(text, tmp_path / "moved.txt")
    text.write_text("Other words.")
    with pytest.raises(UserError, match=r"stands for the text of .*fox.txt.*data.source="):
        score(root, text, name="mine")
    assert digests(root / "evaluations") == before
    assert score(root, moved, name="mine").mine.notna().all()


def test_a_command_that_fails_leaves_the_name_free(root, text, tmp_path):
    (empty := tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(UserError, match="holds no text"):
        score(root, empty, name="mine")
    with pytest.raises(UserError, match="already means something else"):
        score(root, text, name="val_loss")
    assert score(root, text, name="mine").mine.notna().all()


def test_a_damaged_run_stops_no_other_and_is_named(root, text, caplog):
    broken = find_runs(root)[0].folder / "model.safetensors"
    broken.write_bytes(broken.read_bytes()[:-1])
    write_run(root, "wild", 0, "diverged")
    with pytest.raises(UserError, match="1 of 4 scores are missing"):
        score(root, text)
    assert f"{broken} is missing or damaged" in caplog.text
    assert "1 diverged" in caplog.text
    assert load_results(root).fox.count() == 3


@pytest.mark.parametrize("stored", [True, False])
def test_text_that_a_run_was_trained_on_is_scored_only_if_that_is_meant(
    root, trained, text, tmp_path, stored
):
    if not stored:
        shutil.rmtree(root / "tokens")
    part = "\n\n".join(file.read_text() for file in sorted(trained.text.iterdir())[20:40])
    (copy := tmp_path / "part.txt").write_text(part)
    for path in (trained.text, copy):
        with pytest.raises(UserError, match=r"trained on at least \d\d%.*data.allow_overlap=true"):
            score(root, path)
    assert not (root / "evaluations").exists()
    assert score(root, copy, tokens=99, data={"allow_overlap": True}).part.notna().all()
    assert score(root, text).fox.notna().all()


def test_a_dataset_is_scored_on_its_held_out_split(root, text, tmp_path):
    (folder := tmp_path / "set").mkdir()
    (folder / "train.txt").write_text("Other words than those that are held out.")
    assert score(root, folder, data={"kind": "hub"}, name="only").only.notna().all()
    shutil.copy(text, folder / "test.txt")
    score(root, folder, data={"kind": "hub"}, name="held")
    score(root, folder, data={"kind": "hub", "split": "train"}, name="asked")
    results = score(root, text)
    assert list(results.held) == list(results.fox) and list(results.asked) == list(results.only)
    shutil.copy(text, folder / "validation.txt")
    with pytest.raises(UserError, match=r"Set data\.split= to one of: validation, test"):
        score(root, folder, data={"kind": "hub"})


def test_the_command_scores_the_held_out_split_of_a_dataset_on_the_hub(root, text, tmp_path):
    write_jsonl(tmp_path / "repo/train.jsonl", ["Other words than those that are held out."])
    write_jsonl(tmp_path / "repo/test.jsonl", [TEXT])
    with loopback_hub(tmp_path / "repo", tmp_path / "home") as hub:
        arguments = (f"root={root}", "data=hub", "data.path=owner/set", "seed=0,1")
        shown = geoalloc("evaluate", *arguments, env=hub.env).output
    assert "geoalloc report metric=set" in shown
    results = score(root, text)
    assert list(results["set"]) == pytest.approx(list(results.fox), abs=1e-6)


@pytest.mark.parametrize("opens", [False, True])
def test_documents_are_parted_as_in_the_runs_own_token_files(root, trained, tmp_path, opens):
    folder = shutil.copytree(next(root.glob("tokens/*/tokenizer")), tmp_path / "ids")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    def ids_of(texts):
        joined = "".join(f"<s>{each}" for each in texts) if opens else "\n\n".join(texts)
        return tokenizer.encode(joined).ids

    np.array(ids_of(prose(100, words=20)), "<u2").tofile(folder / "train.bin")
    own = ("data=tokens", f"data.path={folder}", f"size.tokenizer={folder}", "size.vocab=448")
    run = trained.train(*own, f"root={tmp_path / 'own'}")
    texts = ["One fox.", "Two dogs."]
    row = torch.tensor([ids_of(texts)])
    expected = pytest.approx(load_run(run.folder)(row, labels=row).loss.item(), abs=1e-5)
    held = write_jsonl(tmp_path / "held.jsonl", texts)
    assert score(tmp_path / "own", held).held[0] == expected
    # A score that was taken with end-of-text ids is taken again.
    (file,) = tmp_path.glob("own/evaluations/held/*/*/*.json")
    old = json.loads(file.read_text()) | {"values": {"loss": 9.0}, "counts": {"tokens": 9}}
    file.write_text(json.dumps(old))
    assert score(tmp_path / "own", held).held[0] == expected


def test_a_part_is_announced_and_lost_tokens_are_an_error(root, text, caplog):
    score(root, text, tokens=100)
    assert "only the first 100 tokens" in caplog.text
    shutil.rmtree(root / "tokens")
    with pytest.raises(UserError, match="4 of 4"):
        score(root)
    assert "geoalloc prepare" in caplog.text


def test_a_task_gives_what_the_models_own_likelihoods_give(root, quiz):
    results = score(root, tasks=[str(quiz)]).set_index("folder")
    for run in find_runs(root):
        model, tokenizer = load_run(run.folder), tokenizer_of(run)
        likelihoods = torch.zeros(len(QUESTIONS), 2)
        for row, each in zip(likelihoods, QUESTIONS, strict=True):
            asked = len(tokenizer.encode(each["question"]))
            for index, choice in enumerate(each["choices"]):
                ids = torch.tensor(tokenizer.encode(each["question"] + choice).ids)
                log_p = model(ids[None]).logits[0, :-1].log_softmax(-1).detach()
                row[index] = log_p.gather(1, ids[1:, None])[asked - 1 :].sum()
        right = torch.tensor([each["answer"] for each in QUESTIONS])
        brier = (likelihoods.softmax(1) - torch.eye(2)[right]).square().sum(1).mean()
        found = results.loc[str(run.folder)]
        assert found["quiz"] == (likelihoods.argmax(1) == right).sum().item() / len(right)
        assert found["quiz.brier_score"] == pytest.approx(brier.item(), abs=1e-6)
    stored = json.loads((root / "evaluations/quiz/evaluation.json").read_text())
    assert [each["higher_is_better"] for each in stored["measures"]] == [True, False]


def test_a_task_counts_by_its_questions(root, quiz, caplog):
    by_name = {"tasks": ["quiz"], "include_path": str(quiz.parent), "fewshot": 1}
    score(root, tasks=[str(quiz)], fewshot=1, only=Filters(seed="0"))
    together = score(root, **by_name)
    assert "Scoring 2 of 4 runs" in caplog.text
    # A run's examples do not depend on the runs that were scored before it.
    alone = score(root, **by_name, name="last", only=Filters(seed="1", allocation="uniform"))
    assert alone["last.brier_score"][3] == together["quiz.brier_score"][3]
    with pytest.raises(UserError, match=r"fewshot=0 \(there 1\)"):
        score(root, tasks=[str(quiz)])
    questions = quiz.with_suffix(".jsonl")
    questions.write_text(questions.read_text().replace('"answer": 1', '"answer": 0 '))
    with pytest.raises(UserError, match="differs: questions="):
        score(root, **by_name)


def test_a_group_gives_its_own_figure_and_then_those_of_its_tasks(root, quiz, monkeypatch):
    # Listing the harness's own tasks would take most of this file's time.
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(quiz))
    quiz.with_stem("again").write_text(quiz.read_text().replace("task: quiz", "task: again"))
    group = quiz.with_stem("group")
    group.write_text("group: both\ntask: [quiz, again]\naggregate_metric_list: [{metric: acc}]")
    first = score(root, tasks=[str(group)], limit=3, only=Filters(seed="0")).iloc[0]
    assert first["both"] == first["both.acc"] == first["both.again.acc"] == first["both.quiz.acc"]
    assert first["both"] in (1 / 3, 2 / 3)
    with pytest.raises(UserError, match="There is no task quizz"):
        score(root, tasks=["quizz"])


def test_a_group_of_groups_gives_its_own_figure_in_its_leaves_direction(root, quiz, monkeypatch):
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(quiz))
    flipped = quiz.with_name("flipped.jsonl")
    flipped.write_text(
        "\n".join(json.dumps(each | {"answer": 1 - each["answer"]}) for each in QUESTIONS)
    )
    text = quiz.read_text().replace("task: quiz", "task: algebra")
    quiz.with_stem("algebra").write_text(text.replace("quiz.jsonl", flipped.name))
    for group, parts in {"stem": "algebra", "arts": "quiz", "exam": "stem, arts"}.items():
        quiz.with_stem(group).write_text(
            f"group: {group}\ntask: [{parts}]\naggregate_metric_list: [{{metric: acc}}]"
        )
    first = score(root, tasks=[str(quiz.with_stem("exam"))], limit=3, only=Filters(seed="0")).iloc[
        0
    ]
    assert first["exam"] == pytest.approx(0.5) != first["exam.algebra.acc"]
    own = json.loads((root / "evaluations/exam/evaluation.json").read_text())["measures"][0]
    assert (own["key"], own["higher_is_better"]) == ("acc", True)


def test_examples_are_not_asked_of_a_task_that_takes_none(root, quiz):
    quiz.write_text(f"num_fewshot: 0\n{quiz.read_text()}")
    with pytest.raises(UserError, match="takes no examples"):
        score(root, tasks=[str(quiz)], fewshot=2)


def test_a_sliding_window_and_capped_logits_are_kept(trained, tmp_path, monkeypatch):
    shape = "size.family=gemma3 size.window=8 size.logit_cap=2"
    monkeypatch.setattr("geoalloc.evaluation.speed.SECONDS", 0)
    trained.train(*shape.split(), "allocation=cosine", "size.multiple=8", f"root={tmp_path}")
    score(tmp_path, speed=True)
    (found,) = score(tmp_path).itertuples()
    assert found.validation == pytest.approx(found.val_loss, abs=1e-6) and found.speed > 0


def test_speed_is_that_of_the_true_widths(root, monkeypatch):
    from geoalloc.evaluation import speed

    seen, clock = set(), [0.0]

    def tick(module, arguments, output):
        """A clock on which a pass takes as long as its first FFN is wide."""
        if hasattr(module, "lm_head"):
            widths = tuple(each.mlp.up_proj.out_features for each in module.model.layers)
            seen.add(widths)
            clock[0] += widths[0]

    monkeypatch.setattr(speed, "SECONDS", 0)
    monkeypatch.setattr(speed, "perf_counter", lambda: clock[0])
    with torch.nn.modules.module.register_module_forward_hook(tick):
        results = score(root, speed=True, speed_batch=2, only=Filters(seed="0")).dropna(
            subset="speed"
        )
    cosine, uniform = (row for _, row in results.iterrows())
    assert seen == {tuple(cosine.widths), (64, 64, 64)}
    assert (uniform.speed, uniform["speed.decode"]) == pytest.approx((100, 2 / 64))
    assert cosine.speed == cosine["speed.prefill_ratio"] == pytest.approx(6400 / cosine.widths[0])
    assert cosine["speed.prefill"] == pytest.approx(2 * 16 / cosine.widths[0])
    weights, cache = 4 * uniform.parameters, 4 * 2 * 3 * 2 * 32 * 32
    assert weights + cache < uniform["speed.memory"] * 2**20 < weights + 3 * cache
    assert uniform["speed.memory_ratio"] == 100
    share = cosine["speed.memory"] / uniform["speed.memory"]
    assert cosine["speed.memory_ratio"] == pytest.approx(100 * share) != 100


def test_the_report_takes_the_names_of_several_evaluations(root, text, monkeypatch, caplog):
    monkeypatch.setattr("geoalloc.evaluation.speed.SECONDS", 0)
    score(root, text, name="fox", speed=True)
    assert "geoalloc report metric=fox_speed" in caplog.text
    write_report(ReportConfig(root=str(root), metric="fox.bits_per_byte"))
    results = load_results(root).groupby("allocation")["fox.bits_per_byte"].mean()
    delta = read_sheet(root / "report-fox.bits_per_byte/deltas.csv")[1]["delta"]
    assert float(delta) == pytest.approx(results.cosine - results.uniform)


@pytest.mark.cuda
def test_a_gpu_gives_val_loss_too(root):
    results = score(root, device="cuda")
    assert list(results.validation) == pytest.approx(list(results.val_loss), abs=1e-4)
    assert (score(root, device="cuda", speed=True, only=Filters(seed="0")).speed > 0).sum() == 2


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({"name": "../up"}, {}, "letters, digits"),
        ({"name": "a.b"}, {}, "letters, digits"),
        ({"fewshot": 1}, {}, "fewshot is for tasks"),
        ({"tasks": ["a"], "limit": 0}, {}, "limit must be at least 1"),
        ({"device": "tpu"}, {}, "device must be"),
        ({}, {"path": "x"}, "Add data=files"),
        ({}, {"kind": "sample", "validation_share": 0.5}, "scores all the text"),
        ({}, {"kind": "files", "path": "o/text/a-6dec5ba23b/validation.jsonl"}, "leave out data="),
        ({"speed": True}, {"max_tokens": 5}, "is for text"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, settings, data, message):
    with pytest.raises(UserError, match=message):
        EvaluateConfig(str(tmp_path), data=ScoredData(**data), **settings)
