"""One contender of training.py. It reads a number of steps, takes them, and prints their time."""

import itertools
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning
import torch
from torch.nn.functional import cross_entropy

from geoalloc.inputs import Inputs, job_of, name_run
from geoalloc.model.size import FAMILIES
from geoalloc.training.fit import fit, initial_model
from geoalloc.training.hardware import choose_hardware
from geoalloc.training.optimisers import optimiser_for
from geoalloc.training.record import Record, matmul_peak, peak_memory_gib
from tools.commands import config_of


class Turns:
    """Call `step_done` after each step. Between turns it waits, off the clock."""

    def __init__(self, hardware):
        self.device = hardware.first_device
        self.wait()

    def wait(self):
        self.left = int(sys.stdin.readline() or sys.exit(0))
        self.steps = self.left
        self.started = time.perf_counter()

    def step_done(self, extra=dict):
        self.left -= 1
        if self.left:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        figures = {"seconds": time.perf_counter() - self.started}
        figures |= {"memory": peak_memory_gib(self.device), **extra()}
        torch.cuda.empty_cache()  # the others need the card
        time.sleep(0.1)  # idle threads spin for a while before they sleep
        print(json.dumps(figures), flush=True)
        self.wait()


def corpus_of(config):
    return Inputs().tokens(config).corpus(job_of(config))


def ours(config, hardware):
    """All that `geoalloc train` does for a step: real batches, CSV, W&B and the progress bar."""
    job, corpus = job_of(config), corpus_of(config)
    run = name_run(job, Inputs().tokens(config), Inputs().widths(config).ensure())

    class Gate(lightning.Callback):
        def on_train_start(self, trainer, module):
            self.turns = Turns(hardware)

        def on_train_batch_end(self, trainer, module, *_):
            (record,) = [one for one in trainer.callbacks if isinstance(one, Record)]
            rows = record.rows[-self.turns.steps :]
            mode = "compiled" if hardware.compile else "eager"
            self.turns.step_done(
                lambda: {
                    "inside": sum(job.tokens_per_step / r["tokens_per_second"] for r in rows),
                    "peak_flops": matmul_peak(module.device, hardware.dtype),
                    "tokens_per_step": job.tokens_per_step,
                    "flops_per_token": config.size.flops_per_token,
                    "setup": f"{hardware.name}, {hardware.precision}, geoalloc {mode}",
                }
            )

    with TemporaryDirectory() as folder:
        fit(job, run.identity, Path(folder), corpus, hardware, [Gate()])


def stock(job):
    """The job's own family, shape and weights, run by transformers' forward pass."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    size = job.size
    model = initial_model(job, [size.width] * size.layers)
    if not (FAMILIES[size.family].windowed and size.context > size.window):
        # Under its own name, compiled SDPA is handed a mask, and so a slower kernel than ours.
        AttentionInterface.register("unmasked_sdpa", sdpa_attention_forward)
        model.config._attn_implementation = "unmasked_sdpa"
    return model, lambda tokens: model(tokens, use_cache=False).logits


def litgpt(job):
    from litgpt import GPT, Config

    size = job.size
    model = GPT(
        Config(
            block_size=size.context,
            padded_vocab_size=size.vocab,
            n_layer=size.layers,
            n_embd=size.hidden,
            n_head=size.heads,
            n_query_groups=size.kv_heads,
            intermediate_size=size.width,
            rotary_percentage=1.0,
            parallel_residual=False,
            bias=False,
            norm_class_name="RMSNorm",
            mlp_class_name="LLaMAMLP",
        )
    )
    model.apply(model._init_weights)
    if size.tied:
        model.lm_head.weight = model.transformer.wte.weight
    return model, model


def plain_loop(build, compiled, config, hardware):
    hardware.activate()
    job, device, size, train = job_of(config), hardware.first_device, config.size, config.train
    model, logits = build(job)
    model.to(device)
    counted = sum(weight.numel() for weight in model.parameters())
    assert counted == size.parameters([size.width] * size.layers)

    def loss_of(rows):
        return cross_entropy(logits(rows[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten())

    if compiled:
        loss_of = torch.compile(loss_of)
    # Real batches at a warm-up rate, like ours: the weights' values can change a CPU's speed.
    warming = replace(job, train=replace(train, lr=train.lr / 10))
    if build is stock:
        optimizer = optimiser_for(warming, model, hardware.dtype)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=warming.train.lr, fused=True)
    corpus = corpus_of(config)
    batches = [corpus.training_rows(0, step, train.batch_size) for step in range(16)]
    batches = [torch.from_numpy(rows).to(device) for rows in batches]
    turns = Turns(hardware)
    for rows in itertools.cycle(batches):
        parts = rows.split(train.microbatch)
        for part in parts:
            with torch.autocast(device.type, torch.bfloat16, enabled=hardware.dtype.itemsize == 2):
                loss = loss_of(part) / len(parts)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip)
        optimizer.step()
        optimizer.zero_grad()
        turns.step_done()


if __name__ == "__main__":
    who, how = sys.argv[1].split()
    rule = [f"allocation={how}"] if who == "geoalloc" else []
    config = config_of(
        "train.val_every=1000000", "train.checkpoint_minutes=1e6", *sys.argv[2:], *rule
    )
    if who == "geoalloc":
        ours(config, choose_hardware(job_of(config)))
    else:
        build = {"stock": stock, "litgpt": litgpt}[who]
        plain_loop(build, how == "compiled", config, choose_hardware(job_of(config)))
