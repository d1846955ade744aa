"""The rate and memory of inference in eager transformers, at true widths and at uniform ones."""

import copy
import statistics
import weakref
from time import monotonic, perf_counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from geoalloc.evaluation.scorer import FLOAT32, MIXED, Machine, Measured, Scorer
from geoalloc.evaluation.stored import RATE, Measure
from geoalloc.model.device import has_bfloat16
from geoalloc.runs import Run

_NOUNS = {"decode": "decode rate", "prefill": "prefill rate", "memory": "memory"}
_UNITS = {"decode": RATE, "prefill": RATE, "memory": "MiB"}
_SHARE = "% of uniform"

DECODED = 32  # tokens, or half the context if that is less
ROUNDS, SECONDS = 6, 1.0  # the least of each, for one run


class Speed(Scorer):
    def __init__(self, machine: Machine, batch: int) -> None:
        asked = machine.asked_precision
        halved = asked == MIXED or (asked == "auto" and has_bfloat16(machine.device))
        self._dtype, self._batch = torch.bfloat16 if halved else torch.float32, batch
        self._precision = "bf16-true" if halved else FLOAT32
        about = f"inference at batch {batch} in {self._precision}, on {machine.name}"
        settings = {"hardware": machine.name, "speed_batch": batch, "weights": self._precision}
        super().__init__(machine, "speed", "speed", about, settings)

    @torch.no_grad()
    def score(self, run: Run, model: Any) -> Measured:
        model.to(self._dtype)
        for weight in model.parameters():
            weight.data = weight.data.clone()  # one that is mapped from its file may be misaligned
        context = model.config.max_position_embeddings
        draws = torch.Generator().manual_seed(0)
        tokens = torch.randint(model.config.vocab_size, (self._batch, context), generator=draws)
        decoded = max(1, min(DECODED, context // 2))
        own, even = _side_by_side([model, _uniform_twin(model)], tokens.to(model.device), decoded)
        values = {}
        for key, noun in _NOUNS.items():
            # Within a round, so that a change in the machine's load cancels.
            ratio = statistics.median(a / b for a, b in zip(own[key], even[key], strict=True))
            values[Measure(f"{key}_ratio", noun, _SHARE, key != "memory")] = 100 * ratio
        for key, noun in _NOUNS.items():
            values[Measure(key, noun, _UNITS[key], key != "memory")] = statistics.median(own[key])
        counts = {"prompt": context - decoded, "decoded": decoded, "rounds": len(own["decode"])}
        return Measured(values, counts, self._precision)


def _uniform_twin(model: Any) -> Any:
    """The same model at equal widths. Its weights are random, which changes no timing."""
    config = copy.deepcopy(model.config)
    layers = len(config.ffn_widths)
    config.ffn_widths = [sum(config.ffn_widths) // layers] * layers
    with model.device:
        return type(model)(config).to(model.dtype).eval()


def _side_by_side(
    models: list[Any], tokens: torch.Tensor, decoded: int
) -> list[dict[str, list[float]]]:
    """Each model's figures in each round. They take turns to go first."""
    figures: list[dict[str, list[float]]] = []
    for model in models:
        with _PeakMemory(model) as memory:
            _rates(model, tokens, decoded)  # this warms it up too
        figures.append({"prefill": [], "decode": [], "memory": [memory.peak / 2**20]})
    rounds, end = 0, monotonic() + SECONDS
    while rounds < ROUNDS or rounds % 2 or monotonic() < end:
        for model, own in list(zip(models, figures, strict=True))[:: -1 if rounds % 2 else 1]:
            for key, rate in _rates(model, tokens, decoded).items():
                own[key].append(rate)
        rounds += 1
    return figures


def _rates(model: Any, tokens: torch.Tensor, decoded: int) -> dict[str, float]:
    """Read the prompt in one pass, and then the last tokens one by one, through the cache."""

    def now() -> float:
        if tokens.device.type == "cuda":
            torch.cuda.synchronize(tokens.device)
        return perf_counter()

    prompt, rest = tokens[:, :-decoded], tokens[:, -decoded:]
    cache = DynamicCache(config=model.config)
    start = now()
    # By position, since transformers is renaming the cache's argument.
    model(prompt, None, None, cache, use_cache=True, logits_to_keep=1)
    middle = now()
    for token in rest.split(1, dim=1):
        model(token, None, None, cache, use_cache=True)
    end = now()
    assert cache.get_seq_length() == tokens.shape[1]
    return {"prefill": prompt.numel() / (middle - start), "decode": rest.numel() / (end - middle)}


class _PeakMemory(TorchFunctionMode):
    """The most bytes in a model's weights and in the tensors made meanwhile, on any device.

    An allocator's own figure would hold the other model too, and a CPU has none.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.peak = 0
        self._live: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        for tensor in (*model.parameters(), *model.buffers()):
            self._count(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._count(result)
        return result

    def _count(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._live:
            self._live[storage] = storage.nbytes()
            self.peak = max(self.peak, sum(self._live.values()))
