"""Next-token cross-entropy, a few rows of logits at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from geoalloc.model.decoder import hidden_states, run_block

# A CPU wants a chunk that stays in cache; a GPU wants one that fills a matrix product.
CHUNK_ROWS = {"cpu": 512, "cuda": 2048}


def loss_and_slope(
    logits: Tensor, targets: Tensor, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy, and its gradient in the logits: softmax minus one-hot."""
    capped = logits
    if cap:
        squashed = torch.tanh(logits.float() / cap)
        capped = squashed * cap
    log_p = capped.log_softmax(dim=-1, dtype=torch.float32)
    losses = -log_p.gather(1, targets[:, None])[:, 0]
    slope = log_p.exp_()
    if torch.compiler.is_compiling():
        # A comparison fuses into the softmax kernel. A scatter would store float32 first.
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        slope = torch.where(is_target, slope - 1, slope)
    else:
        slope.scatter_(1, targets[:, None], slope.gather(1, targets[:, None]) - 1)
    if cap:
        slope *= 1 - squashed.square()
    return losses, slope.to(logits.dtype)


@functools.cache
def _has_mixed_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether one kernel can add a product of `dtype` matrices to a float32 one, as CUDA's can.

    The factors lie in memory as the loss's do. Their sum is exact in float32 and in nothing less.
    """
    left, right = (
        (torch.arange(32 * columns, device=device) % 13).view(32, columns).float()
        for columns in (24, 16)
    )
    total = torch.full((24, 16), 2**-8, device=device)
    expected = total + (left[:, :, None] * right[:, None]).sum(dim=0)
    try:
        torch.addmm(total, left.to(dtype).T, right.to(dtype), out_dtype=total.dtype, out=total)
    except torch.OutOfMemoryError:
        raise  # which says nothing of the kernel, and must not be remembered
    except RuntimeError:  # no such kernel, or one that refuses these types or this card
        return False
    return torch.equal(total, expected)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` is as large as the embedding, so it should be passed over only once."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif _has_mixed_products(total.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so none is kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, softmax: Any, train: bool
    ) -> Tensor:
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        cast_states, cast_weight = states.to(dtype), weight.to(dtype)
        total = states.new_zeros((), dtype=torch.float64)
        if train:
            by_states, by_weight = torch.empty_like(states), torch.zeros_like(weight)
            ctx.save_for_backward(by_states, by_weight)
        for start in range(0, len(states), CHUNK_ROWS[device]):
            rows = slice(start, start + CHUNK_ROWS[device])
            losses, slope = softmax(cast_states[rows] @ cast_weight.T, targets[rows])
            total += losses.sum(dtype=torch.float64)
            if train:
                by_states[rows] = slope @ cast_weight
                _add_product(by_weight, slope.T, cast_states[rows])
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        by_states, by_weight = ctx.saved_tensors
        return by_states * scale, by_weight * scale, None, None, None


class SummedLoss:
    """The float64 sum of the losses of `rows[:, 1:]`, each predicted from the tokens before."""

    def __init__(self, *, compile: bool = False, backend: Any = "inductor") -> None:
        self._block: Callable[..., Any] = run_block
        self._softmax: Callable[..., Any] = loss_and_slope
        if compile:
            # With the FFN's width as a variable, one graph serves every block of every rule, and
            # a sweep's later runs find it in torch's cache.
            torch.compiler.config.dynamic_sources = r".*\['mlp'\].*\['weight'\]"
            # Each microbatch that is tried adds a graph for each kind of block. The default is 8.
            torch.compiler.config.recompile_limit = 256
            # Under DDP torch would cut each block into several graphs. This has no public switch.
            torch._dynamo.config.optimize_ddp = False
            # The embedding stays eager: compiled, its backward adds in no fixed order.
            self._block, self._softmax = (
                torch.compile(part, backend=backend, fullgraph=True, dynamic=False)
                for part in (run_block, loss_and_slope)
            )

    def __call__(self, model: Any, rows: Tensor) -> Tensor:
        states = hidden_states(model, rows[:, :-1], self._block).flatten(0, 1)
        targets = rows[:, 1:].flatten()
        cap = getattr(model.config, "final_logit_softcapping", None)
        softmax = functools.partial(self._softmax, cap=cap)
        return _ChunkedCrossEntropy.apply(
            states, model.lm_head.weight, targets, softmax, torch.is_grad_enabled()
        )
