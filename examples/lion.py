"""An optimiser of your own. From the checkout, add train.optimizer=examples.lion.build

- Every weight must be in a parameter group. To freeze a weight, give its group a rate of 0.
- geoalloc applies the schedule to each group's rate, and clips the gradients before `step`.
- `step` must accept `closure`. Validation uses the weights as `step` left them.
- `state_dict()` may hold only tensors and plain Python values, so that a run can resume. torch is
  seeded before each step, so an optimiser that draws random numbers also resumes exactly.
- After an edit to the module, or to another of yours that it imports, runs start afresh.
- `train.beta1`, `train.beta2` and `train.width_scaling` do not apply, and are refused.
"""

from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    """Steps by the sign of a blend of momentum and gradient (arXiv 2302.06675)."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                # What lies in `self.state` goes into the checkpoint.
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                direction = state["momentum"].lerp(weight.grad, 0.1).sign()
                weight.sub_(direction + group["weight_decay"] * weight, alpha=group["lr"])
                state["momentum"].lerp_(weight.grad, 0.01)


def build(model: torch.nn.Module, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    """A sign is a larger step than AdamW's, so matrices take a third of the rate."""
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    norms = [weight for weight in model.parameters() if weight.ndim == 1]
    groups: list[dict[str, Any]] = [
        {"params": matrices, "lr": lr / 3, "weight_decay": 3 * weight_decay},
        {"params": norms, "lr": lr, "weight_decay": 0.0},
    ]
    return Lion(groups, {})
