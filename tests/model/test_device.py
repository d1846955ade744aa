"""No card is to be had, so a script stands in for nvidia-smi, and a folder for the PCI bus."""

import pytest
import torch

from geoalloc.logs import warn_once
from geoalloc.model.device import choose_device, device_name


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One on which torch finds no GPU."""

    def install(smi=None, cuda=None, on_bus=False):
        warn_once.cache_clear()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr("geoalloc.model.device._PCI", tmp_path / "pci")
        if smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        if on_bus:
            (slot := tmp_path / "pci/0000:01:00.0").mkdir(parents=True)
            (slot / "vendor").write_text("0x10de\n")
            (slot / "class").write_text("0x030000\n")

    return install


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        (("NVIDIA RTX A6000, 535.183.01", "13.0"), ["535.183.01", "CUDA 13.0", "for CUDA 12,"]),
        (("NVIDIA RTX A6000, 580.65.06", None), ["A6000", "the CPU only", "build for CUDA 13"]),
        (("NVIDIA RTX A6000, 580.65.06", "12.8"), ["/dev/nvidia*"]),
        (("Tesla K80, 418.87", "12.8"), ["Upgrade the driver to 525"]),
        (("Failed to initialize NVML: Driver/library version mismatch", "13.0"), ["reboot"]),
        ((None, "13.0", True), ["0000:01:00.0", "no nvidia-smi"]),
    ],
)
def test_a_card_that_torch_cannot_use_is_explained(machine, caplog, setup, words):
    machine(*setup)
    assert choose_device("auto", "reference.device").type == "cpu"
    with pytest.raises(ValueError, match="size=440m needs a GPU") as needed:
        choose_device(needs_gpu="size=440m")
    with pytest.raises(ValueError, match="accelerator=cuda") as asked:
        choose_device("cuda")
    for message in (caplog.text, str(needed.value), str(asked.value)):
        assert all(word in message for word in [torch.__version__, *words]), message
    assert "reference.device=cpu" in caplog.text


def test_the_cpu_is_taken_quietly_if_chosen_or_alone(machine, monkeypatch, caplog):
    machine()
    assert choose_device().type == "cpu"
    machine("NVIDIA RTX A6000, 535.183.01", "13.0")
    assert choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device().type == "cpu"
    assert not caplog.text
    assert device_name(torch.device("cpu"), 2).endswith(", 2 threads")


def test_a_card_that_the_build_has_no_kernels_for_is_not_used(machine, monkeypatch):
    machine(cuda="13.0")
    answers = {"is_available": True, "device_count": 2, "get_arch_list": ["sm_75", "compute_120"]}
    for name, answer in (answers | {"get_device_name": "Tesla V100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(7, 0), (8, 6)].__getitem__)
    assert choose_device(card=1) == choose_device("cuda:1") == torch.device("cuda:1")
    with pytest.raises(ValueError, match=r"no kernels.*V100"):
        choose_device("cuda")
    with pytest.raises(ValueError, match="has 2 usable GPUs"):
        choose_device("cuda:2")
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(13, 0), (8, 6)].__getitem__)
    assert choose_device("cuda") == torch.device("cuda:0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_70", "sm_80"])
    assert choose_device("cuda:1") == torch.device("cuda:1")
    with pytest.raises(ValueError, match=r"no kernels for a card as new.*a newer CUDA"):
        choose_device("cuda")
