"""A transformers folder at the trained widths, with the few lines of code that load it."""

import copy
from pathlib import Path
from typing import Any

import transformers

from geoalloc.model.saving import write_weights
from geoalloc.store import write_text

MODULE = "modeling_variable_width"
_HEADS = {
    "AutoModel": transformers.MODEL_MAPPING,
    "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "AutoModelForSequenceClassification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "AutoModelForTokenClassification": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}

# A class is made when it is asked for, since an older transformers may lack one of the others.
_SOURCE = '''\
"""VariableWidthX is transformers' X, with an FFN of width `config.ffn_widths[l]` in layer l."""

import copy

import transformers


def __getattr__(name):
    if not name.startswith("VariableWidth"):
        raise AttributeError(name)
    stock = getattr(transformers, name.removeprefix("VariableWidth"))

    def __init__(self, config):
        stock.__init__(self, config)
        for layer, width in zip(self.base_model.layers, config.ffn_widths, strict=True):
            own = copy.copy(config)
            own.intermediate_size = width
            layer.mlp = type(layer.mlp)(own)
        self.post_init()

    globals()[name] = type(name, (stock,), {"__init__": __init__, "__module__": __name__})
    return globals()[name]
'''


def save_compact(model: Any, folder: Path) -> None:
    """The config keeps its family's model type, so `load_run` reads the folder too."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.auto_map = {
        auto: f"{MODULE}.VariableWidth{classes[type(config)].__name__}"
        for auto, classes in _HEADS.items()
        if type(config) in classes
    }
    write_text(folder / f"{MODULE}.py", _SOURCE)
    write_weights(folder, {key: weight.detach() for key, weight in model.named_parameters()})
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
