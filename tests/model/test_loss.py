import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from geoalloc.model.loss import CHUNK_ROWS, SummedLoss, _has_mixed_products
from tests.decoders import SIZE, decoder, flat_gradient, random_rows, relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def forget_compiled_code_and_kernels():
    _has_mixed_products.cache_clear()
    yield
    _has_mixed_products.cache_clear()
    torch.compiler.reset()


def assert_matches_plain(loss_function, model, rows, *, bfloat16=False):
    plain = model(rows, labels=rows).loss
    with torch.autocast(rows.device.type, torch.bfloat16, enabled=bfloat16):
        fast = loss_function(model, rows) / rows[:, 1:].numel()
    assert fast.item() == pytest.approx(plain.item(), abs=5e-3 if bfloat16 else 2e-6)
    error = relative_error(flat_gradient(fast, model), flat_gradient(plain, model))
    assert error < (3e-2 if bfloat16 else 1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bfloat16", [False, True])
def test_loss_and_gradients_over_several_chunks_match_the_plain_ones(device, bfloat16):
    rows = random_rows(90).to(device)
    assert_matches_plain(SummedLoss(), decoder().to(device), rows, bfloat16=bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "bfloat16"),
    [
        ("cpu", False),
        pytest.param("cuda", False, marks=pytest.mark.cuda),
        pytest.param("cuda", True, marks=pytest.mark.cuda),
    ],
)
def test_compiled_loss_and_gradients_match_the_plain_ones(device, bfloat16):
    model = decoder().to(device)
    assert_matches_plain(
        SummedLoss(compile=True), model, random_rows(4).to(device), bfloat16=bfloat16
    )


@pytest.mark.parametrize("device", DEVICES)
def test_the_weight_gradient_is_added_up_inside_its_product_where_a_kernel_can(device):
    class Mixed(TorchDispatchMode):
        """Notes each such product. A CPU has no kernel for it, so there it stands in for CUDA's."""

        products = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.addmm.dtype_out:
                total, left, right, dtype = args
                assert (left.dtype, right.dtype, total.dtype) == (*[torch.bfloat16] * 2, dtype)
                assert kwargs["out"] is total
                self.products += len(total) == SIZE.vocab
                if not (total.is_cuda and torch.backends.cuda.is_built()):
                    return total.add_(left.float() @ right.float())
            return function(*args, **(kwargs or {}))

    rows = random_rows(90).to(device)
    with Mixed() as mixed:
        assert_matches_plain(SummedLoss(), decoder().to(device), rows, bfloat16=True)
    assert mixed.products == math.ceil(rows[:, 1:].numel() / CHUNK_ROWS[device])


def refusing(total, product):
    raise RuntimeError("self and mat2 must have the same dtype")


@pytest.mark.parametrize(
    "kernel",
    [
        refusing,
        lambda total, product: total.copy_(product),
        lambda total, product: total,
        lambda total, product: total.copy_((total + product).bfloat16()),
    ],
    ids=["refuses", "overwrites", "writes elsewhere", "rounds"],
)
def test_a_kernel_that_does_not_add_up_rightly_is_not_used(kernel):
    class Faulty(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is not torch.ops.aten.addmm.dtype_out:
                return function(*args, **(kwargs or {}))
            self.calls += 1
            return kernel(args[0], args[1].float() @ args[2].float())

    with Faulty() as faulty:
        assert_matches_plain(SummedLoss(), decoder(), random_rows(90), bfloat16=True)
    assert faulty.calls == 1


def test_no_tensor_holds_all_the_logits():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    size = replace(SIZE, vocab=2000)
    model, rows = decoder(size=size), random_rows(100, size)
    with Largest() as largest:
        SummedLoss()(model, rows).backward()
    assert 0 < largest.elements < rows[:, 1:].numel() * size.vocab / 4


@pytest.mark.slow
def test_one_graph_covers_every_width_with_causal_attention_and_no_mask():
    graphs, calls = [], []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    widths = [16 * (n + 1) for n in range(10)] + [16, 16]
    model = decoder(widths, size=replace(SIZE, layers=12))
    loss = SummedLoss(compile=True, backend=backend)
    for step in range(3):
        loss(model, random_rows(2, seed=step)).backward()
    assert len(graphs) == 2  # the block, and the softmax
    assert len(calls) == 3 * (12 + 1)
    attention = [
        node
        for graph in graphs
        for node in graph.graph.nodes
        if "scaled_dot_product_attention" in str(node.target)
    ]
    assert len(attention) == 1
    for node in attention:
        assert node.kwargs["is_causal"] is True
        assert node.kwargs["attn_mask"] is None


@pytest.mark.slow
def test_blocks_without_an_ffn_add_one_graph():
    graphs = []
    model, rows = decoder([0, 32, 0, 48], size=replace(SIZE, layers=4)), random_rows(2)
    loss = SummedLoss(compile=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_matches_plain(loss, model, rows)
    assert len(graphs) == 3


@pytest.mark.cuda
@pytest.mark.parametrize("compile", [False, True])
def test_the_flash_kernel_alone_suffices(compile):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    rows = random_rows(4)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.autocast("cuda", torch.bfloat16):
        fast = SummedLoss(compile=compile)(decoder().cuda(), rows.cuda()) / rows[:, 1:].numel()
    fast.backward()
    assert fast.item() == pytest.approx(decoder()(rows, labels=rows).loss.item(), abs=5e-3)
