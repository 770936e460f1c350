"""Writes AWQ, AutoRound, compressed-tensors, bitsandbytes and block-FP8 folders, from the formats' descriptions.

Each `*_layer` function takes a shape and returns random tensors in its format, and the `[out, in]` weight they mean.
"""

import json

import torch

from support.gptq import Gptq, edited_json, edited_tensors, pack_bits

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, "packing_format": "auto_round"}

# compressed-tensors' schemes, as changes to W4A16.
CHANNEL_FP8 = {"format": "float-quantized", "num_bits": 8, "type": "float", "strategy": "channel", "group_size": None}
BLOCK_FP8 = CHANNEL_FP8 | {"strategy": "block", "block_structure": [16, 48]}
W8A8 = CHANNEL_FP8 | {"format": "int-quantized", "type": "int"}
MXFP4 = {"format": "mxfp4-pack-quantized", "type": "float"}
NVFP4 = {"format": "nvfp4-pack-quantized", "type": "float", "strategy": "tensor_group", "group_size": 16}


def compressed_tensors(*weights):
    """The settings, with a group for each dictionary of changes to W4A16."""
    usual = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    groups = [{"targets": ["Linear"], "input_activations": None, "weights": usual | own} for own in weights or [{}]]
    formats = [group["weights"].pop("format", "pack-quantized") for group in groups]
    if is_mixed := len(set(formats)) > 1:
        groups = [group | {"format": name} for group, name in zip(groups, formats, strict=True)]
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if is_mixed else formats[0],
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


def _spread(scales, shape, block):
    return scales[torch.arange(shape[0]) // block[0]][:, torch.arange(shape[1]) // block[1]]


def compressed_bytes_layer(shape, dtype=torch.float8_e4m3fn, block=(1, None), symmetric=True):
    """FP8 or int8. None in `block` is the whole side."""
    sides = [side or size for side, size in zip(block, shape, strict=True)]
    grid = [-(-size // side) for size, side in zip(shape, sides, strict=True)]
    codes, scales = (50 * torch.randn(shape)).clamp(-128, 127).to(dtype), (0.001 + 0.002 * torch.rand(grid)).bfloat16()
    zeros = torch.zeros(grid) if symmetric else torch.randint(-128, 128, grid, dtype=torch.int8)
    tensors = {"weight_scale": scales} | ({} if symmetric else {"weight_zero_point": zeros})
    tensors = {"weight": codes} | {key: tensor if block[0] else tensor[0] for key, tensor in tensors.items()}
    return tensors, (codes.float() - _spread(zeros, shape, sides)) * _spread(scales.float(), shape, sides)


def fp4_values(codes):
    exponents, mantissas = codes >> 1 & 3, codes & 1
    sizes = torch.where(exponents == 0, mantissas / 2, (1 + mantissas / 2) * 2.0 ** (exponents - 1))
    return torch.where(codes < 8, sizes, -sizes)


def fp4_layer(shape, group_size=16):
    """NVFP4, or with groups of 32 MXFP4."""
    codes, grid = torch.randint(16, shape), (shape[0], -(-shape[1] // group_size))
    tensors = {"weight_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)}
    if group_size == 16:
        stored, divisor = (100 + 348 * torch.rand(grid)).to(torch.float8_e4m3fn), 7000 + 1000 * torch.rand(1)
        tensors |= {"weight_scale": stored, "weight_global_scale": divisor}
        scales = stored.double() / divisor
    else:
        exponents = torch.randint(-6, -3, grid)
        tensors["weight_scale"], scales = (exponents + 127).to(torch.uint8), 2.0**exponents
    return tensors, (fp4_values(codes) * _spread(scales, shape, (1, group_size))).float()


def auto_round_layer(shape, bits=4, group_size=32):
    """In the packing `auto_round`, which has true zero points. Half the scales are negative."""
    weight = Gptq.random(*shape, bits, group_size)
    weight.scales *= 2 * torch.randint(2, weight.scales.shape) - 1
    return {key: tensor for key, tensor in weight.tensors("gptq_v2").items() if key != "g_idx"}, weight.dense()


def bitsandbytes_layer(shape, kind="nf4", block=64, nested_block=256, storage=torch.uint8, table=None):
    """The tables are random too, since a reader must use the stored ones. `nested_block` None is plain scales."""
    count, block_count = shape[0] * shape[1], -(-shape[0] * shape[1] // block)
    codes, table = torch.randint(16, (count + count % 2,)), torch.rand(16) * 2 - 1 if table is None else table.clone()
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
    return {"weight": codes, "weight_scale_inv": stored}, codes.float() * _spread(scales, shape, block)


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
