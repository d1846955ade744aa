import pytest
import torch

from geoalloc.inputs import job_of
from geoalloc.training.hardware import choose_hardware
from tests.resolved import train_now
from tests.running import make_config


@pytest.fixture
def gpus(monkeypatch):
    """Pretend that the machine has cards of these compute capabilities."""

    def install(*capabilities):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: (capabilities[i], 0))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50", "sm_90"])
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # or a real card would be called unusable

    return install


def test_a_paper_size_without_a_gpu_stops_before_any_download(gpus, tmp_path):
    gpus()
    config = make_config("allocation=topo_hyper", "size=440m", f"root={tmp_path}")
    with pytest.raises(ValueError, match=r"needs a GPU.*quickstart.*trainer\.accelerator=cpu"):
        train_now(config)
    assert not list(tmp_path.iterdir())
    assert choose_hardware(job_of(make_config("trainer.accelerator=cpu"))).precision == "32-true"


@pytest.mark.parametrize(
    ("capability", "precision", "compiled"),
    [(8, "bf16-mixed", True), (7, "32-true", True), (6, "32-true", False)],
)
def test_each_card_gets_the_fastest_path_that_it_can_run(gpus, capability, precision, compiled):
    gpus(capability)
    hardware = choose_hardware(job_of(make_config()))
    assert (hardware.accelerator, hardware.precision) == ("cuda", precision)
    assert hardware.compile == compiled
    assert not choose_hardware(job_of(make_config("train.compile=false"))).compile


def test_a_cpu_compiles_only_long_runs(gpus):
    gpus()
    assert not choose_hardware(job_of(make_config("size=tiny"))).compile
    assert choose_hardware(job_of(make_config("size=study"))).compile


@pytest.mark.parametrize("variable", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_a_gpu_gets_expandable_segments_unless_the_user_set_its_allocator(
    gpus, monkeypatch, variable
):
    gpus(7)
    made = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", made.append)
    monkeypatch.setattr("os.environ", {variable: "max_split_size_mb:128"} if variable else {})
    choose_hardware(job_of(make_config())).activate()
    assert made == ([] if variable else ["expandable_segments:True"])


def test_without_a_compiler_or_headers_a_gpu_trains_eagerly_and_says_so(gpus, monkeypatch, caplog):
    gpus(8)
    monkeypatch.setattr("sysconfig.get_path", lambda name: "/nowhere")
    assert not choose_hardware(job_of(make_config())).compile
    assert "python3-dev" in caplog.text
    monkeypatch.setenv("CC", "no-such-cc")
    assert not choose_hardware(job_of(make_config())).compile
    assert "Install no-such-cc" in caplog.text


@pytest.mark.parametrize(
    ("cards", "overrides", "message"),
    [
        ([], ["size=tiny", "trainer.accelerator=gpu"], "finds no CUDA GPU"),
        ([8], ["trainer.devices=2"], "has 1 usable GPUs"),
        ([8, 8], ["trainer.devices=2", "train.batch_size=1"], "cannot be split"),
        ([7], ["trainer.precision=bf16-mixed"], "no bfloat16"),
    ],
)
def test_impossible_hardware_is_refused(gpus, cards, overrides, message):
    gpus(*cards)
    with pytest.raises(ValueError, match=message):
        choose_hardware(job_of(make_config(*overrides)))
