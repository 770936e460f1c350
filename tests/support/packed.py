"""Writes AWQ, compressed-tensors, bitsandbytes and block-FP8 folders, from the formats' descriptions.

Each `*_layer` function takes a shape and returns random tensors in its format, and the `[out, in]` weight they mean.
"""

import json

import torch

from support.gptq import Gptq, edited_json, edited_tensors, pack_bits

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed_tensors(*weights):
    """The settings, with a group for each dictionary of changes to W4A16."""
    usual = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    groups = [{"targets": ["Linear"], "input_activations": None, "weights": usual | own} for own in weights or [{}]]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
    }


def awq_layer(shape, group_size=32):
    def words(fields):
        return pack_bits(fields.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1).T, 4).T

    weight = Gptq.random(*shape, 4, group_size)
    return {"qweight": words(weight.codes), "qzeros": words(weight.zeros), "scales": weight.scales}, weight.dense()


def compressed_layer(shape, bits=4, group_size=32, symmetric=True, act_order=False):
    weight = Gptq.random(*shape, bits, group_size, act_order)
    weight.scales = weight.scales.bfloat16()
    tensors = {
        "weight_packed": pack_bits(weight.codes, bits).T,
        "weight_scale": weight.scales.T,
        "weight_shape": torch.tensor(shape),
    }
    if symmetric:
        weight.zeros.fill_(2 ** (bits - 1))
    else:
        tensors["weight_zero_point"] = pack_bits(weight.zeros.T, bits)
    if act_order:
        tensors["weight_g_idx"] = weight.g_idx
    return tensors, weight.dense()


def bitsandbytes_layer(shape, kind="nf4", block=64, nested_block=256, storage=torch.uint8):
    """The tables are random too, since a reader must use the stored ones. `nested_block` None is plain scales."""
    count, block_count = shape[0] * shape[1], -(-shape[0] * shape[1] // block)
    codes, table = torch.randint(16, (count + count % 2,)), torch.rand(16) * 2 - 1
    state = {"quant_type": kind, "blocksize": block, "dtype": "bfloat16", "shape": list(shape)}
    tensors = {
        "weight": (codes[::2] * 16 + codes[1::2]).to(torch.uint8).view(storage)[:, None],
        "weight.quant_map": table,
    }
    if nested_block is None:
        scales = tensors["weight.absmax"] = 0.1 + 0.1 * torch.rand(block_count)
    else:
        indices, nested_table = torch.randint(256, (block_count,)), torch.rand(256) * 2 - 1
        nested = 0.1 * torch.rand(-(-block_count // nested_block))
        scales = nested_table[indices] * nested[torch.arange(block_count) // nested_block] + 0.15625
        state |= {"nested_blocksize": nested_block, "nested_dtype": "float32", "nested_offset": 0.15625}
        tensors["weight.absmax"] = indices.to(torch.uint8)
        tensors |= {"weight.nested_absmax": nested, "weight.nested_quant_map": nested_table}
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = json_tensor(state)
    return tensors, (table[codes[:count]] * scales[torch.arange(count) // block]).view(shape)


def json_tensor(content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


def fp8_layer(shape, block=(128, 128), scale_dtype=torch.float32):
    codes = (torch.randn(shape) * 50).clamp(-448, 448).to(torch.float8_e4m3fn)
    grid = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    if scale_dtype in (torch.uint8, torch.float8_e8m0fnu):
        exponents = torch.randint(-11, -7, grid)
        stored, scales = (exponents + 127).to(torch.uint8).view(scale_dtype), 2.0**exponents
    else:
        scales = (stored := (0.001 + 0.002 * torch.rand(grid)).to(scale_dtype)).float()
    spread = scales[torch.arange(shape[0]) // block[0]][:, torch.arange(shape[1]) // block[1]]
    return {"weight": codes, "weight_scale_inv": stored}, codes.float() * spread


def write_folder(model, folder, settings, layer, **own_layers):
    """Give `model`'s projections the weights that `layer` makes, and save it so. `model` stays as its dense twin.

    `own_layers` maps a projection's name to another function, or to None to leave it dense.
    """
    stored = {}
    for name, module in model.named_modules():
        if make := own_layers.get(name.rpartition(".")[2], layer if name.endswith("_proj") else None):
            stored[name], module.weight.data = make(tuple(module.weight.shape))
    model.save_pretrained(folder)
    with edited_tensors(folder) as tensors:
        for name, own in stored.items():
            del tensors[f"{name}.weight"]
            tensors.update({f"{name}.{key}": tensor for key, tensor in own.items()})
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] = settings
