"""GPT-2's real clouds. `python -m tests.geometry.gpt2` rewrites the few that the tests keep."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

KEPT = Path(__file__).with_name("gpt2_clouds.npz")
KEPT_LAYERS = (1, 7, 11)


def capture_gpt2(texts=None, **settings):
    """One `LayerStates` for each sequence and layer. The default text is Python's own help."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from geoalloc.probes.capture import capture
    from geoalloc.probes.sequences import draw_samples
    from geoalloc.probes.settings import Measure

    name = "openai-community/gpt2"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    texts = texts or list(dict.fromkeys(topics.values()))
    samples = draw_samples(model, tokenizer, texts, Measure(**settings))
    return [states for sample in samples for states in capture(model, sample)]


def kept_clouds(layer):
    """Z and H of 96 tokens. Each is rotated into 96 coordinates, so `shift` has no meaning."""
    with np.load(KEPT) as clouds:
        return clouds[f"layer{layer}"].astype(np.float64)


if __name__ == "__main__":
    layers = capture_gpt2(sequences=1, points=96)
    pairs = {f"layer{layer}": (layers[layer - 1].z, layers[layer - 1].h) for layer in KEPT_LAYERS}
    np.savez_compressed(
        KEPT,
        **{
            key: [np.linalg.qr(cloud.T, mode="r").T for cloud in pair]
            for key, pair in pairs.items()
        },
    )
