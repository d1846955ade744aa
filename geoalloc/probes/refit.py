"""Keep an FFN's strongest neurons, and refit its output projection to them by least squares."""

from dataclasses import dataclass

import torch

# Of each neuron's own variance. It keeps duplicates solvable, and pulls a neuron's column
# towards its original one, so dropping neurons that do nothing costs exactly nothing.
RIDGE = 1e-4
_STRIPS = 8  # only a triangle of the Gram matrix is computed, in this many strips


class Moments:
    """The mean and covariance of a layer's activations, a batch at a time."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._count = 0
        self._origin = torch.zeros(width, device=device)
        self._sum = torch.zeros(width, dtype=torch.float64, device=device)
        self._upper = torch.zeros(width, width, dtype=torch.float64, device=device)

    def add(self, activations: torch.Tensor) -> None:
        """Shape (tokens, width), float32."""
        if not self._count:
            # Products in float32 are twice as fast, and accurate enough about a near mean.
            self._origin = activations.mean(dim=0)
        centred = activations - self._origin
        self._count += len(centred)
        self._sum += centred.sum(dim=0)
        step = -(-len(self._sum) // _STRIPS)
        for start in range(0, len(self._sum), step):
            rows = slice(start, start + step)
            self._upper[rows, start:] += centred[:, rows].T @ centred[:, start:]

    def mean(self) -> torch.Tensor:
        return self._origin + self._sum / self._count

    def covariance(self) -> torch.Tensor:
        products = self._upper.triu()
        products += self._upper.triu(1).T
        offset = self._sum / self._count
        return products.div_(self._count).addr_(offset, offset, alpha=-1)


@dataclass(frozen=True)
class Narrowed:
    """An output projection that reads only the `kept` neurons."""

    kept: torch.Tensor  # (width,)
    weight: torch.Tensor  # (width, hidden)
    intercept: torch.Tensor  # (hidden,)

    def __call__(self, activations: torch.Tensor) -> torch.Tensor:
        return activations[..., self.kept] @ self.weight + self.intercept


class Refit:
    """The narrowed projections of one layer, up to `widest` neurons.

    Neurons are ranked by spread times column norm. The kept sets are thus nested, and the leading
    blocks of one Cholesky factor solve every width.
    """

    def __init__(
        self, moments: Moments, weight: torch.Tensor, bias: torch.Tensor | None, widest: int
    ) -> None:
        """`weight` has shape (hidden, width)."""
        weight, covariance = weight.detach().double(), moments.covariance()
        variance = covariance.diagonal().clamp(min=0)
        strength = variance.sqrt() * weight.norm(dim=0)
        self._order = strength.argsort(descending=True, stable=True)[:widest]
        self._mean = moments.mean()
        # The variance of a constant neuron is only the rounding of its mean.
        padded = variance + RIDGE * (variance + (1e-3 * self._mean) ** 2)
        covariance.diagonal().copy_(padded.where(padded > 0, 1))
        rows = covariance[self._order]
        self._factor = torch.linalg.cholesky(rows[:, self._order])
        self._whitened = torch.linalg.solve_triangular(self._factor, rows @ weight.T, upper=False)
        self._mean_output = weight @ self._mean + (0 if bias is None else bias.detach())

    def narrowed(self, width: int) -> Narrowed:
        kept, factor = self._order[:width], self._factor[:width, :width]
        weight = torch.linalg.solve_triangular(factor.T, self._whitened[:width], upper=True)
        intercept = self._mean_output - self._mean[kept] @ weight
        return Narrowed(kept, weight.float(), intercept.float())
