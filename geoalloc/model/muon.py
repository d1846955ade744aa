"""Muon and AdamW as one optimiser, since Lightning would count two as two steps.

Muon replaces a matrix's momentum by the nearest matrix whose singular values are all about 1.
This is `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, but for two things: matrices
of one shape are orthogonalised together, and in the precision of the run.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz on a stack (count, rows, columns), with rows ≤ columns.

    From X / ‖X‖, five times: X ← aX + (bG + cG²)X, where G = XXᵀ.
    """
    a, b, c = _QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def update_scale(shape: Sequence[int]) -> float:
    """What gives an orthogonal update the root mean square that is usual for AdamW's, 0.2."""
    return 0.2 * math.sqrt(max(shape))


def _lying(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the groups that hold `"muon": True`, and AdamW for the others."""

    def __init__(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], dtype: torch.dtype
    ) -> None:
        # `fused` tells load_state_dict to put AdamW's step counts on the weights' device.
        super().__init__(groups, {"muon": False, "betas": betas, "fused": True})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        by_shape = defaultdict(list)
        for group in self.param_groups:
            if group["muon"]:
                for weight in group["params"]:
                    by_shape[_lying(weight).shape].append((weight, group))
            else:
                self._adamw(group)
        for members in by_shape.values():
            stack = torch.stack([_lying(self._nesterov(weight)) for weight, _ in members])
            for (weight, group), update in zip(members, orthogonalise(stack), strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                _lying(weight).add_(update, alpha=-group["lr"] * update_scale(weight.shape))
        return loss

    def _nesterov(self, weight: Any) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - _MOMENTUM)
        return weight.grad.lerp(momentum, _MOMENTUM).to(self.dtype)

    def _adamw(self, group: dict[str, Any]) -> None:
        weights = group["params"]
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = weight.new_zeros(())
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
        adamw(
            weights,
            [weight.grad for weight in weights],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
