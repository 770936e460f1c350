"""Writes QuIP# tensors and folders in both layouts, and builds their dense weights, from the formats' description."""

from dataclasses import dataclass

import numpy as np
import torch

from qtrain.formats.hadamard_factors import fixed_factor
from qtrain_kernels.quip.codebook import look_up
from support.gptq import edited_json, edited_tensors

CODEBOOKS = {2: "E8P12", 3: "E8P12RVQ3B", 4: "E8P12RVQ4B"}
RESIDUAL_SCALES = {2: 0, 3: 1 / 2.04, 4: 1 / 3.45}


def orthogonal_matrix(size, factor=None):
    """float64. `factor` is orthogonal."""
    factor = torch.ones(1, 1) if factor is None else factor
    index = np.arange(size // len(factor))
    sylvester = torch.from_numpy(1.0 - 2 * (np.bitwise_count(index[:, None] & index) % 2))
    return torch.kron(factor.double().cpu().contiguous(), sylvester / len(index) ** 0.5)


def random_factor(width):
    order = width // (width & -width)
    return torch.linalg.qr(torch.randn(order, order)).Q.contiguous().half() if order > 1 else None


def random_codes(rows, columns, bits):
    main, residual = torch.randint(2**16, (2, rows, columns // 8))
    return main.short(), {2: None, 3: residual.byte(), 4: residual.short()}[bits]


@dataclass
class Quip:
    bits: int
    main: torch.Tensor
    residual: torch.Tensor | None
    SU: torch.Tensor
    SV: torch.Tensor
    Wscale: torch.Tensor
    had_left: torch.Tensor | None
    had_right: torch.Tensor | None

    @classmethod
    def random(cls, out_features, in_features, bits=2, per_channel=False, factor=random_factor):
        signs = [((0.5 + torch.rand(size)) * torch.randn(size).sign()).half() for size in (in_features, out_features)]
        scale = ((0.5 + torch.rand((out_features,) * per_channel)) * 0.7 / in_features**0.5).half()
        codes = random_codes(out_features, in_features, bits)
        return cls(bits, *codes, *signs, scale, factor(in_features), factor(out_features))

    def dense(self):
        """`[out, in]`, float32."""
        values = look_up(self.main).double()
        if self.residual is not None:
            values += RESIDUAL_SCALES[self.bits] * look_up(self.residual)
        inner = self.Wscale.view(-1, 1) * values.flatten(1)
        left, right = orthogonal_matrix(len(self.SV), self.had_right), orthogonal_matrix(len(self.SU), self.had_left)
        return (self.SV[:, None] * (left @ inner @ right.T) * self.SU).float()

    def tensors(self):
        """As QuIP-for-all writes them."""
        main = self.main.long() & 0xFFFF
        if self.bits == 2:
            packed = self.main
        elif self.bits == 3:
            packed = torch.stack([self.residual, main & 255, main >> 8], dim=2).byte().flatten(1).view(torch.int32)
        else:
            packed = (main << 16 | self.residual.long() & 0xFFFF).int()
        stored = {name: getattr(self, name) for name in ("SU", "SV", "Wscale", "had_left", "had_right")}
        stored |= {"Qidxs": packed, "weight": torch.zeros(())}
        return {name: tensor for name, tensor in stored.items() if tensor is not None}

    def official_tensors(self):
        assert self.bits == 2
        codes = self.main.numpy().astype(np.uint64) & np.uint64(0xFFFF)
        parity = np.bitwise_count(codes & np.uint64(255)) % 2
        lanes = zip((7, 5, 6, 4, 3, 1, 2, 0), (0, 4, 1, 5, 2, 6, 3, 7), strict=True)
        low = sum(((codes ^ parity) >> ours & 1) << theirs for ours, theirs in lanes) ^ parity

        row, vector = np.indices(codes.shape, dtype=np.uint64)
        tile = row // 16 * (codes.shape[1] // 8) + vector // 8
        word, slot = 32 * tile + 4 * (row % 16 // 2) + vector % 8 // 2, row % 2 + 2 * (vector % 2)
        words = np.zeros(codes.size // 4, dtype=np.uint64)
        np.add.at(words, word, (codes >> 8 << 8 * slot) + sum((low >> j & 1) << 32 + 4 * j + slot for j in range(8)))
        packed = torch.from_numpy(words.view(np.int64)).view(len(codes), -1)
        return {"Qidxs": packed, "SU": self.SU, "SV": self.SV, "Wscale": self.Wscale, "codebook_id": torch.tensor(7)}


def write_quip_folder(model, folder, bits=2, per_channel=False, dense=()):
    """Give `model`'s projections random weights and save it as QuIP-for-all does. `model` stays as its dense twin."""
    stored = {}
    for name, module in model.named_modules():
        if name.endswith("_proj") and not name.endswith(tuple(dense)):
            weight = Quip.random(*module.weight.shape, bits, per_channel)
            module.weight.data = weight.dense()
            stored |= {f"{name}.{key}": tensor for key, tensor in weight.tensors().items()}
    settings = {"codebook": CODEBOOKS[bits], "use_rand": True, "per_channel": per_channel, "opt_resid_scale": None}
    _save(model, folder, stored, quantization_config={"quant_method": "QUiP", **settings})


def write_official_folder(model, folder):
    """Likewise, at 2 bits, with q, k and v in one matrix and up and gate in another."""
    matrices = {
        "self_attn.qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "self_attn.o_proj": ["o_proj"],
        "mlp.upgate_proj": ["up_proj", "gate_proj"],
        "mlp.down_proj": ["down_proj"],
    }
    stored = {}
    for index, layer in enumerate(model.model.layers):
        for name, parts in matrices.items():
            modules = [layer.get_submodule(f"{name.partition('.')[0]}.{part}") for part in parts]
            widths = [module.out_features for module in modules]
            weight = Quip.random(sum(widths), modules[0].in_features, factor=_official_factor)
            own = weight.official_tensors()
            scales = own.setdefault("fuse_scales", (0.5 + torch.rand(len(parts))).half()) if parts[1:] else [1]
            for module, rows, scale in zip(modules, weight.dense().split(widths), scales, strict=True):
                module.weight.data = rows * scale
            stored |= {f"model.layers.{index}.{name}.{key}": tensor for key, tensor in own.items()}
    dropped = [name for name in model.state_dict() if name.endswith("_proj.weight")]
    _save(model, folder, stored, dropped, quip_params={"codebook": "E8P12", "codebook_version": 1, "model_version": 1})


def _official_factor(width):
    odd = width // (width & -width)
    return fixed_factor(4 * odd, is_official=True) if odd > 1 else None


def _save(model, folder, stored, dropped=(), **settings):
    model.save_pretrained(folder)
    with edited_tensors(folder) as tensors:
        for name in dropped:
            del tensors[name]
        tensors.update(stored)
    with edited_json(folder / "config.json") as config:
        config.update(settings)
