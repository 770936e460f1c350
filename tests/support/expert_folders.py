"""Folders in which each expert is three quantized linear layers, as tools write them."""

import re

from support.gptq import Gptq, edited_json, edited_tensors

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}


def gptq_layer(shape, **layout):
    weight = Gptq.random(*shape, **layout)
    return weight.tensors("gptq_v2"), weight.dense()


def write_expert_folder(model, folder, settings, layer, parts=("gate_proj", "up_proj", "down_proj"), own_layers=None):
    """Give `model`'s experts the weights that `layer` makes, and save it so. `model` stays as its dense twin.

    `own_layers` maps the end of a layer's name, such as "2.up_proj", to another function.
    """
    stored = {}
    for path, experts in model.named_modules():
        if not path.endswith(".experts"):
            continue
        for part, stack in zip(parts, [*experts.gate_up_proj.data.chunk(2, 1), experts.down_proj.data], strict=True):
            for index, weight in enumerate(stack):
                own, dense = (own_layers or {}).get(f"{index}.{part}", layer)(tuple(weight.shape))
                stored |= {f"{path}.{index}.{part}.{key}": tensor for key, tensor in own.items()}
                weight.copy_(dense)
    model.save_pretrained(folder, save_original_format=False)
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors.update(stored)
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] = settings


def rename_tensors(folder, pattern, replacement):
    with edited_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)
