"""Writes GPTQ tensors and folders bit by bit, from the format's description."""

import json
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def pack_bits(codes, bits):
    """Along the first axis, lowest bit first."""
    stream = (codes.numpy().T[:, :, None] >> np.arange(bits) & 1).reshape(codes.shape[1], -1).astype(np.uint8)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    words = np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4")
    return torch.from_numpy(words.T.copy())


def subtract_from_words(words, offsets):
    values = words.numpy().view(np.uint32) - np.resize(np.array(offsets, dtype=np.uint32), words.shape[1])
    return torch.from_numpy(values.view(np.int32))


@dataclass
class Gptq:
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    g_idx: torch.Tensor
    bits: int

    @classmethod
    def random(cls, out_features, in_features, bits=4, group_size=32, act_order=False):
        g_idx = torch.arange(in_features, dtype=torch.int32) // group_size
        shape = (int(g_idx[-1]) + 1, out_features)
        scales = ((0.5 + torch.rand(shape)) * 2 / 2**bits / in_features**0.5).half()
        codes, zeros = torch.randint(2**bits, (in_features, out_features)), torch.randint(2**bits, shape)
        return cls(codes, scales, zeros, g_idx[torch.randperm(in_features)] if act_order else g_idx, bits)

    def dense(self):
        """`[out, in]`, float32."""
        groups = self.g_idx.long()
        return (self.scales.double()[groups] * (self.codes - self.zeros[groups])).T.float().contiguous()

    def tensors(self, checkpoint_format="gptq"):
        """As GPTQModel 7.7 writes them."""
        qzeros = pack_bits(self.zeros.T, self.bits).T.contiguous()
        if checkpoint_format == "gptq" and self.bits == 3:
            qzeros = pack_bits((self.zeros.T - 1) % 8, 3).T.contiguous()
        elif checkpoint_format == "gptq":
            qzeros = subtract_from_words(qzeros, [sum(1 << shift for shift in range(0, 32, self.bits))])
        qweight = pack_bits(self.codes, self.bits)
        return {"qweight": qweight, "scales": self.scales, "qzeros": qzeros, "g_idx": self.g_idx}


def write_gptq_folder(model, folder, layouts=None, **settings):
    """Give `model`'s projections random quantized weights and save it in GPTQ form. `model` stays as its dense twin.

    `layouts` maps a projection's name to arguments for `Gptq.random`, or to None to leave it dense.
    """
    settings = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 32,
        "meta": {"quantizer": ["gptqmodel:7.7.0"]},
    } | settings
    weights = {}
    for name, module in model.named_modules():
        layout = (layouts or {}).get(name.rpartition(".")[2], {} if name.endswith("_proj") else None)
        if layout is not None:
            layout = {"bits": settings["bits"], "group_size": settings["group_size"]} | layout
            weights[name] = Gptq.random(*module.weight.shape, **layout)
            module.weight.data = weights[name].dense()
    model.save_pretrained(folder)

    with edited_tensors(folder) as tensors:
        for name, weight in weights.items():
            del tensors[f"{name}.weight"]
            stored = weight.tensors(settings.get("checkpoint_format", "gptq"))
            tensors.update({f"{name}.{key}": tensor for key, tensor in stored.items()})
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] = settings
    return weights


@contextmanager
def edited_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


@contextmanager
def edited_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))
