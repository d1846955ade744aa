"""What `diagnose` and `calibrate` compute for one layer, against passes through a changed copy."""

import copy

import numpy as np
import torch

from geoalloc.probes.narrowing import Narrowing, WidthCurves
from geoalloc.probes.sensitivity import RankRemoval
from geoalloc.reference.settings import Calibrate
from tools.census import oracle
from tools.census.building import VOCAB

LAYER = 1
DOCUMENTS = [*map(tuple, np.random.default_rng(0).integers(10, VOCAB, (40, 40)).tolist())]
SETTINGS = Calibrate(widths=[0.01, 0.05, 0.1], spliced=[0.1], sequences=4, length=20)


@torch.no_grad()
def loss(model, ids):
    ids = torch.as_tensor(ids)
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return float(torch.nn.functional.cross_entropy(logits.double(), ids[1:]))


def name_in(model, wanted):
    return next(name for name, module in model.named_modules() if module is wanted)


@torch.no_grad()
def check_diagnose(model, site):
    sequences = np.array(DOCUMENTS)[:2, :20]
    found = RankRemoval(model, sequences).rises([LAYER], 0.5)
    changed = copy.deepcopy(model)
    weight = changed.get_submodule(name_in(model, site.projection)).weight
    u, s, vh = torch.linalg.svd(weight.double(), full_matrices=False)
    s[len(s) // 2 :] = 0
    weight.copy_(u * s @ vh)
    expected = [loss(changed, ids) - loss(model, ids) for ids in sequences]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


@torch.no_grad()
def check_calibrate(model, site):
    curves = WidthCurves(model, None, DOCUMENTS, SETTINGS)
    row = curves.measure(LAYER)
    widest = round(0.1 * max(curves.widths))
    narrowing = Narrowing(model, None, DOCUMENTS, SETTINGS, widest=widest, for_check=False)
    narrowed = narrowing.refit(LAYER, row.kept[-1]).narrowed(row.kept[-1])

    def splice(module, args, whole):
        rows = narrowed(args[0]).flatten(0, -2)
        rows[0] = whole.flatten(0, -2)[0]
        return rows.view_as(whole)

    changed, block, ids = copy.deepcopy(model), name_in(model, site.block), narrowing.scored[1]
    changed.get_submodule(name_in(model, site.projection)).register_forward_hook(splice)
    before, after = (oracle.block_output(each, block, ids[:-1]) for each in (model, changed))
    error = np.square(after - before).sum(axis=1)[1:].mean()
    np.testing.assert_allclose(row.errors[-1][1], error, rtol=1e-3)
    rise = loss(changed, ids) - loss(model, ids)
    np.testing.assert_allclose(row.rises[0][1], rise, rtol=1e-3, atol=1e-5)
