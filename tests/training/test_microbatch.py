"""`train.microbatch=auto`. A meter of live tensors stands in for a GPU's allocator."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from geoalloc.allocation.settings import Allocation
from geoalloc.inputs import Inputs, job_of
from geoalloc.machine import Room
from geoalloc.model.loss import SummedLoss
from geoalloc.model.size import FAMILIES
from geoalloc.train import train
from geoalloc.training import memory
from geoalloc.training.fit import initial_model
from geoalloc.training.hardware import choose_hardware
from geoalloc.training.optimisers import build_optimiser
from tests.running import make_config
from tests.training.test_memory import assert_same_training

CPU = torch.device("cpu")


class Meter(TorchDispatchMode):
    """Counts the bytes of live tensors, and refuses to pass `capacity`."""

    def __init__(self, capacity=float("inf")):
        super().__init__()
        self.capacity, self.live, self.peak = capacity, {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, held := sum(self.live.values()))
        if held > self.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result


def job_with(*overrides):
    return job_of(make_config("size=tiny", "trainer.accelerator=cpu", *overrides))


def peak_of_training(job, widths, rows):
    """Over two real steps of two passes each."""
    with Meter() as meter:
        model = initial_model(job, widths)
        optimiser = build_optimiser(model, job.train, torch.float32)
        for _ in range(2):
            for part in torch.zeros(2, rows, job.size.context + 1, dtype=torch.int64):
                SummedLoss()(model, part).backward()
            optimiser.step()
            optimiser.zero_grad()
    return meter.peak


def tried(job, capacity, widest, monkeypatch):
    with Meter(capacity) as meter:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (capacity, capacity))
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: meter.peak)
        monkeypatch.setattr(
            torch.cuda, "reset_peak_memory_stats", lambda _: setattr(meter, "peak", 0)
        )
        chosen = memory.gpu_microbatch(job, choose_hardware(job), CPU, widest)
    assert not meter.live, "the trials must leave the device empty"
    return chosen


def test_candidates_split_the_batch_evenly():
    assert memory.candidates(256, compiled=True) == [2**n for n in range(9)]
    assert memory.candidates(16, compiled=False) == [1, 2, 3, 4, 6, 8, 16]
    assert memory.candidates(7, compiled=True) == [1, 2, 3, 4, 7]


@pytest.mark.slow
def test_trials_find_the_largest_that_fits_the_widest_rule(monkeypatch):
    job, uneven = job_with("train.batch_size=12", "size.vocab=300"), [16, 16, 16, 720]
    capacity = peak_of_training(job, [192] * 4, 6) / 0.89
    assert tried(job, capacity, 192, monkeypatch) == 6
    assert tried(job, capacity, 720, monkeypatch) == 4
    assert peak_of_training(job, uneven, 4) < 0.9 * capacity < peak_of_training(job, uneven, 6)
    assert tried(job, 10 * capacity, 720, monkeypatch) == 12
    assert tried(job, 1000, 720, monkeypatch) == 1


class Whitening(torch.optim.SGD):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            if weight.ndim == 2:
                torch.linalg.inv(weight.grad[:8, :8])
        return super().step(closure)


def whitening(model, lr, weight_decay):
    return Whitening(model.parameters(), lr)


@pytest.mark.slow
def test_trials_suit_an_optimiser_that_inverts_its_gradients(monkeypatch):
    job = job_with("train.batch_size=2", f"train.optimizer={__name__}.whitening")
    assert tried(job, 2**30, 192, monkeypatch) == 2


@pytest.mark.slow
def test_compiled_trials_leave_no_weight_behind(monkeypatch):
    built, build = [], memory.build_decoder

    def watched(*arguments):
        model = build(*arguments)
        built.extend(weakref.ref(weight.untyped_storage()) for weight in model.parameters())
        return model

    monkeypatch.setattr(memory, "build_decoder", watched)
    monkeypatch.setattr(memory, "SummedLoss", partial(SummedLoss, backend="aot_eager"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**30))
    for name in ("max_memory_allocated", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    job = job_with("train.batch_size=2", "train.compile=true")
    try:
        assert memory.gpu_microbatch(job, choose_hardware(job), CPU, 192) == 2
        assert built
        assert sum(storage() is not None for storage in built) == 0
    finally:
        torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_calculated_memory_brackets_the_measured(family):
    job = job_with(f"size.family={family}", "train.optimizer=muon", "size.vocab=300")
    hardware = choose_hardware(job)
    activations = peak_of_training(job, [48, 48, 48, 624], 4) - memory.state_bytes(job, hardware)
    assert 1 < activations / (4 * job.sequence_bytes(4)) < memory._EAGER_FACTOR


def test_a_cpu_takes_less_as_its_memory_or_its_share_shrinks(monkeypatch):
    def chosen(gib, *overrides):
        monkeypatch.setattr(memory, "host_room", lambda n: Room(int(gib * 2**30) // n, ""))
        job = job_with("train.batch_size=64", *overrides)
        return memory.cpu_microbatch(job, choose_hardware(job))

    assert chosen(100) == 64 > chosen(0.3) > chosen(0.3, "train.runs_per_card=3") > chosen(0) == 1
    assert chosen(0.1) == chosen(0.3, "train.runs_per_card=3")


@pytest.mark.slow
def test_runs_side_by_side_divide_the_threads(monkeypatch):
    monkeypatch.setattr("geoalloc.training.hardware.cores", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    jobs = (job_with(f"train.runs_per_card={count}") for count in (1, 3, 9))
    assert [choose_hardware(job).threads for job in jobs] == [8, 2, 1]


@pytest.mark.slow
def test_auto_is_the_same_run_as_any_microbatch(toy):
    auto = toy.train("train.microbatch=auto")
    assert auto.result.microbatch == 8
    assert auto.folder == toy.folder("train.microbatch=3")
    assert_same_training(auto, toy.train("train.microbatch=3", "replicate=1"))


def test_every_job_of_a_sweep_is_told_its_widest_ffn(toy, monkeypatch):
    config, inputs = toy.config("train.microbatch=auto", "trainer.accelerator=auto"), Inputs()
    impossible = Allocation(kind="manual", widths=[1, 2])
    inputs.sweep_rules = [Allocation(), Allocation(kind="manual", widths=[16, 160, 16]), impossible]
    told = []
    monkeypatch.setattr("geoalloc.train._train_here", lambda job, *_: told.append(job.widest_ffn))
    for rule in inputs.sweep_rules[:2]:
        train(replace(config, allocation=rule), inputs)
    assert told == [160, 160]


@pytest.mark.parametrize("value", ["0", "-1", "most", "2.5", "true"])
def test_other_values_are_refused(value):
    with pytest.raises(Exception, match=r"train\.microbatch"):
        make_config(f"train.microbatch={value}")
