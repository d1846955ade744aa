"""Small decoders and token rows for tests."""

import torch

from geoalloc.model.decoder import build_decoder
from geoalloc.model.initialisation import initialise
from geoalloc.model.size import Size

SIZE = Size(name="toy", layers=3, hidden=32, heads=2, width=64, multiple=16, context=24, vocab=300)
UNIFORM, UNEVEN = [64, 64, 64], [112, 64, 16]


def decoder(widths=UNEVEN, seed=0, size=SIZE, std=0.1, **options):
    model = build_decoder(size, widths)
    initialise(model, seed, std, **options)
    return model


def random_rows(count, size=SIZE, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(size.vocab, (count, size.context + 1), generator=generator)


def flat_gradient(loss, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())])


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())
