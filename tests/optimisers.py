"""Functions that a user might give as `train.optimizer`, good and bad."""

from fractions import Fraction

import torch


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.grad += 0.1 * torch.randn_like(weight)
        super().step(closure)


class Bare(torch.optim.SGD):
    def step(self):
        super().step()


def noisy(model, lr, weight_decay):
    return Noisy(model.parameters(), lr, momentum=0.9, weight_decay=weight_decay)


def with_an_object(model, lr, weight_decay):
    return torch.optim.SGD([{"params": model.parameters(), "share": Fraction(1, 2)}], lr)


def two(model, lr, weight_decay):
    return [noisy(model, lr, weight_decay)] * 2


def blocks_only(model, lr, weight_decay):
    return noisy(model.model.layers, lr, weight_decay)


def without_a_rate(model, lr, weight_decay):
    return torch.optim.Optimizer(model.parameters(), {})


def without_a_closure(model, lr, weight_decay):
    return Bare(model.parameters(), lr)


def without_decay(model, lr):
    return torch.optim.SGD(model.parameters(), lr)


def stock_muon(model, lr, weight_decay):
    return torch.optim.Muon(model.parameters(), lr)
