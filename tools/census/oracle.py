"""Z and H, computed with none of geoalloc's code.

geoalloc replaces outputs and runs single blocks. This sets an FFN's weights to zero and runs the
whole model. Which weights those are was read from each family's source, and is listed here.
"""

import copy
import re

import torch

BLOCK = re.compile(r"(?P<block>.*?\b(layers|layer|h|blocks)\.\d+)\.(?P<rest>.*)")
TOWERS = ("vision", "visual", "audio", "image", "vqmodel")
FFN = (
    "mlp. shared_mlp. block_sparse_moe. experts. feed_forward. ffn. ff. mlp_block. fc1. fc2. "
    "intermediate.dense. output.dense."
)


def ffn_weights(model):
    """For each block with an FFN, the names of that FFN's weights and biases."""
    found = {}
    for name, _ in model.named_parameters():
        match = BLOCK.fullmatch(name)
        if not match or any(tower in name for tower in TOWERS):
            continue
        kind = getattr(model.get_submodule(match["block"]), "block_type", None)
        starts = ["mixer."] if kind in ("mlp", "moe") else FFN.split()  # Nemotron-H
        owner = model.get_submodule(name.rpartition(".")[0])
        if match["rest"].startswith(tuple(starts)) and "Norm" not in type(owner).__name__:
            found.setdefault(match["block"], []).append(name)
    return found


@torch.no_grad()
def block_output(model, block, ids, zeroed=()):
    """As (tokens, features), or None if text does not reach the block."""
    model, seen = copy.deepcopy(model), []
    for name in zeroed:
        model.get_parameter(name).zero_()

    def read(module, args, output):
        if not torch.is_tensor(output):
            output = getattr(output, "hidden_states", output[0])
        seen.append(output.clone())

    model.get_submodule(block).register_forward_hook(read)
    model(input_ids=torch.as_tensor(ids)[None], use_cache=False)
    if not seen:
        return None
    (output,) = seen
    if "Gemma3n" in type(model).__name__:  # its four streams come before the batch
        output = output.permute(1, 2, 0, 3)
    return output.reshape(len(ids), -1).numpy()


def clouds(model, ids):
    """Z and H of each layer."""
    pairs = [
        (block_output(model, block, ids, weights), block_output(model, block, ids))
        for block, weights in ffn_weights(model).items()
    ]
    return [(z, h) for z, h in pairs if h is not None]
