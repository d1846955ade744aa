"""Tiny random references of real transformers classes, with a real tokenizer and some text."""

import functools
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB = 400
TEXTS = [text[:3000] for text in dict.fromkeys(topics.values())][:40]

# Small `measure.*` settings, as keywords and as overrides.
SMALL = {"sequences": 2, "length": 48, "points": 24}
SMALL_OVERRIDES = [f"measure.{key}={value}" for key, value in SMALL.items()]

# A name for each way of building a block: its model type, and what else its config needs.
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma2": ("gemma2", {"head_dim": 16}),
    "gemma3": ("gemma3_text", {"head_dim": 16}),
    "olmo2": ("olmo2", {}),
    "gpt2": ("gpt2", {"n_inner": 48}),
    "gpt_neox": ("gpt_neox", {"use_parallel_residual": True}),
    "gpt_neox_sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "phi": ("phi", {}),
    "phi3": ("phi3", {}),
}


@functools.cache
def _trained_bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(TEXTS, trainer)
    return bpe.to_str()


def tiny_tokenizer(*, bos=False):
    """A byte-level BPE in which <s> is 0 and </s> is 1. With `bos`, texts open on <s>."""
    bpe = Tokenizer.from_str(_trained_bpe())
    if bos:
        bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>")


def tiny_model(family="llama", *, seed=0, layers=3, **options):
    """A causal LM in eval mode. `family` is a key of FAMILIES, or any other model type."""
    model_type, needs = FAMILIES.get(family, (family, {}))
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = AutoConfig.for_model(model_type, **shape | needs | options)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        # Fresh norms are all alike, which would hide a mix-up between two of them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_reference(folder, family="llama", **options):
    """Write a folder that serves as `reference.source`, and return it."""
    tiny_model(family, **options).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def measuring(folder, source, *overrides):
    """Overrides that measure `source` in a moment, on text files, with `root` in `folder`."""
    text = folder / "text"
    if not text.exists():
        text.mkdir()
        for index, document in enumerate(TEXTS):
            (text / f"{index}.txt").write_text(document, encoding="utf-8")
    data = ["data=files", f"data.path='{text}'", "data.probe_share=0.3"]
    places = [f"root='{folder / 'root'}'", f"reference.source='{source}'"]
    return [*places, *data, *SMALL_OVERRIDES, *overrides]
