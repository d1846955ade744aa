import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from subprocess import PIPE

import pytest
import yaml

import geoalloc as package
from geoalloc.__main__ import VERBS
from geoalloc.settings import CONF
from tests.running import command, geoalloc, imported_by, main, make_config

HEAVY = {"torch", "transformers", "lightning", "datasets", "wandb", "scipy", "matplotlib"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.lrr=3", "Unknown key train.lrr. Did you mean train.lr?"),
        ("+typo=3", "Unknown key typo."),
        ("-m seed=0,1 +train.typo=3", "Unknown key train.typo."),
        ("size=huge", "Choose from 128m, 256m, 440m, small, study, tiny."),
        ("train.lr=abc", "train.lr: Value 'abc'"),
        ("train.lr=nan", "train.lr must be above 0"),
        ("-m seed=0,1 train.batch_size=0", "train.batch_size must be at least 1"),
        ("size.width=100", "multiple of size.multiple=64"),
        ("allocation=topo_hyper allocation.floor=2", "floor"),
        ("+trainer.max_steps=3", "Use train.steps or train.tokens instead."),
        ("trainer.gradient_clip_val=1", "Use train.clip instead."),
        ("+trainer.foo=1", "Unknown key trainer.foo."),
        ("trainer.deterministic=true", "+trainer.deterministic="),
        ("trainer.precision=16-mixed", "auto, bf16-mixed, 32-true"),
        ("out=elsewhere", "out is for allocate, not train."),
        ("+trainer.log_every_n_steps=0", "must be at least 1"),
        ("trainer.devices=[0,0]", "distinct GPUs"),
        ("seed=1,2", "Add -m"),
        ("experiment=paper_440m", "Add -m"),
        ("-m experiment=paper_diagnostics", "is for diagnose or measure"),
        ("logger.project=team/name", "A team goes in logger.entity"),
        ("data=files", "needs data.path="),
        ("allocation.widths=[1,2", "quote"),
        ("train.steps=1.5", "train.steps: Value '1.5'"),
        ("size.layers=100000", "size.layers must be at most 1,024, not 100000."),
        ("-m seed=range(1000000000)", "makes 1,000,000,000 jobs, and geoalloc's limit is 10,000"),
        ("-m seed=range(101) replicate=range(100)", "This sweep makes 10,100 jobs"),
        ("-m seed=range(3,3)", "gives no value"),
        ("-m train.runs_per_card=2 hydra/launcher=slurm", "use launch/sweep.sbatch"),
    ],
)
def test_a_bad_setting_gets_one_line_and_starts_nothing(tmp_path, arguments, message):
    process = geoalloc("train", *arguments.split(), f"root={tmp_path}", succeeds=False)
    (line,) = process.output.splitlines()
    assert line.startswith("Error: ")
    assert message in line
    assert {path.name for path in tmp_path.iterdir()} <= {"logs"}


@pytest.mark.slow
def test_every_shipped_config_composes():
    needs = dict.fromkeys(("files", "hub", "tokens"), "data.path=x")
    options = [path for path in CONF.glob("*/*.yaml") if path.parent.name != "allocation"]
    assert len(options) > 20
    for path in options:
        make_config(f"{path.parent.name}={path.stem}", needs.get(path.stem, "seed=0"))


@pytest.mark.slow
@pytest.mark.parametrize("verb", VERBS)
def test_help_imports_nothing_heavy(verb):
    assert not imported_by(verb, "--help") & HEAVY


@pytest.mark.slow
def test_help_lists_the_options_and_the_settings():
    shown = geoalloc("train", "-m", "size=440m", "--help-all").stdout
    for part in ("Train one rule", "size: 128m, 256m, 440m, small, study, tiny"):
        assert part in shown
    assert re.search(r"width: 3072 +# The uniform FFN width, in neurons", shown)
    assert yaml.safe_load(shown[shown.index("\nroot:") :]) == asdict(make_config("size=440m"))


@pytest.mark.parametrize("verb", VERBS)
def test_help_fits_two_screens(verb, capsys):
    with pytest.raises(SystemExit):
        main(verb, "--help")
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) <= 66 and f"geoalloc {verb}" in shown
    assert ("diagnose:" in shown) == (verb == "diagnose")


@pytest.mark.slow
def test_help_into_a_closed_pipe_is_quiet():
    with subprocess.Popen(command("train", "--help"), stdout=PIPE, stderr=PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


@pytest.mark.slow
def test_skipping_a_finished_run_imports_nothing_heavy(toy):
    result = toy.train().folder / "result.json"
    written = result.stat().st_mtime_ns
    assert not imported_by("train", *toy.arguments()) & HEAVY
    assert result.stat().st_mtime_ns == written


@pytest.mark.slow
def test_the_console_script_lists_and_runs_verbs():
    def run(*arguments):
        script = Path(sys.executable).with_name("geoalloc")
        return subprocess.run([script, *arguments], capture_output=True, text=True)

    assert all(verb in run().stdout for verb in VERBS)
    assert "layers: 24" in run("train", "size=440m", "--cfg", "job").stdout
    assert "Unknown verb 'trian'" in run("trian").stderr


def test_the_public_api_is_lazy_and_whole():
    code = "import geoalloc, sys; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__


@pytest.mark.slow
def test_no_secret_reaches_a_file_or_the_screen(toy):
    secret = "hf_" + "s3cret" * 6
    for arguments in (
        ["-m", "seed=0,1", f"+logger.key={secret}"],
        ["-m", f"data.path=/no,'https://me:{secret}@localhost/text'"],
        [f"data.path=/no/{secret}"],
    ):
        process = geoalloc(
            "train", *toy.arguments(*arguments), succeeds=False, env={"HF_TOKEN": secret}
        )
        assert secret not in process.output
    logs = [path.read_text() for path in toy.root.rglob("*") if path.is_file()]
    assert any("<HF_TOKEN>" in text for text in logs)
    assert not any(secret in text for text in logs)


@pytest.mark.slow
def test_a_sweep_can_name_files_by_job(tmp_path):
    out = f"out={tmp_path}/${{hydra:job.num}}.json"
    geoalloc("allocate", "-m", "allocation=glob([cos*,lin*])", out, f"root={tmp_path}")
    assert sorted(path.name for path in tmp_path.glob("*.json")) == ["0.json", "1.json"]


@pytest.mark.slow
def test_a_search_of_too_many_runs_is_refused(tmp_path):
    wide = ("search.shapes=99", "search.explore_seeds=1000")
    process = geoalloc("search", *wide, "dry_run=true", f"root={tmp_path}", succeeds=False)
    assert "This search makes 100,012 jobs, and geoalloc's limit is 10,000" in process.output
