"""Save, spoil and load tiny checkpoints."""

import json

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from geoalloc.reference.loading import loaded
from tests.references import VOCAB, tiny_model, tiny_tokenizer
from tests.resolved import reference_of

MERGE = "reference.merge_adapter=true"
IDS = torch.arange(2, 22)[None]
BIAS = "model.layers.1.mlp.down_proj.bias"


def logits(config):
    with loaded(reference_of(config)) as (model, _), torch.no_grad():
        return model(IDS).logits


def assert_loads_as(config, model):
    torch.testing.assert_close(logits(config), model.eval()(IDS).logits, atol=1e-4, rtol=0)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes, file="model.safetensors"):
    """None removes a tensor."""
    weights = {k: v for k, v in (load_file(folder / file) | changes).items() if v is not None}
    save_file(weights, folder / file, metadata={"format": "pt"})


def pruned(family, widths, **options):
    model = tiny_model(family, **options)
    for name, parameter in model.named_parameters():
        if 48 in parameter.shape or (96 in parameter.shape and "gate_up" in name):
            width = widths[int(next(part for part in name.split(".") if part.isdigit()))]
            axis = next(axis for axis, size in enumerate(parameter.shape) if size in (48, 96))
            kept = parameter.shape[axis] // 48 * width
            parameter.data = parameter.data.narrow(axis, 0, kept).contiguous()
    for module in model.modules():
        if hasattr(module, "nf"):
            module.nf = len(module.bias)
        elif isinstance(module, torch.nn.Linear):
            module.out_features, module.in_features = module.weight.shape
    return model


def adapted(model, folder, base=None, kind=None, **options):
    """Save an adapter of `model` that changes it, and return the unmerged model."""
    torch.manual_seed(0)
    lora = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    wrapped = get_peft_model(model, kind or LoraConfig(**lora | options))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    wrapped.save_pretrained(folder, save_embedding_layers=model.config.vocab_size == VOCAB + 8)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))
    return wrapped
