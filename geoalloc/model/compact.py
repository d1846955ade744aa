"""A transformers folder at the trained widths, with the few lines of code that load it."""

import copy
from pathlib import Path
from typing import Any

from geoalloc.config.families import family_of
from geoalloc.model.decoder import stock_class
from geoalloc.model.saving import write_weights
from geoalloc.system.store import write_text

MODULE = "modeling_variable_width"

# `variable_width_class`, spelt out for one family, for a stranger to read before trusting it.
_SOURCE = '''\
"""A stock {stock} whose layer l has an FFN of width `config.ffn_widths[l]`."""

import copy

from transformers import {stock}


class {name}({stock}):
    def __init__(self, config):
        super().__init__(config)
        for layer, width in zip(self.model.layers, config.ffn_widths, strict=True):
            own = copy.copy(config)
            own.intermediate_size = width
            layer.mlp = type(layer.mlp)(own)
        self.post_init()
'''


def save_compact(model: Any, folder: Path) -> None:
    """The config keeps its family's model type, so `load_run` reads the folder too."""
    config, name = copy.deepcopy(model.config), type(model).__name__
    config.architectures = [name]
    config.auto_map = {"AutoModelForCausalLM": f"{MODULE}.{name}"}
    stock = stock_class(family_of(config.model_type)).__name__
    write_text(folder / f"{MODULE}.py", _SOURCE.format(name=name, stock=stock))
    write_weights(folder, {key: weight.detach() for key, weight in model.named_parameters()})
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
