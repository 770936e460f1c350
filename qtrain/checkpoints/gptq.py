"""GPTQ checkpoints: their settings, and what each writer did to the zero points."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, Self

import torch
from torch import Tensor

from qtrain.checkpoints.patterns import require_quick
from qtrain.checkpoints.quantization import Rounded
from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats import gptq
from qtrain.formats.base import Weight
from qtrain.formats.grouped_int import GroupedInt, words_of
from qtrain_kernels.bit_packing import unpack, word_count

# What GPTQModel before 7.0 subtracted from each run of three 3-bit words. It is not a 1 in every field.
_OLD_3_BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)


@dataclass(frozen=True)
class GptqSettings:
    bits: int
    group_size: int | None
    act_order: bool
    symmetric: bool
    checkpoint_format: str
    file_stem: str
    gptqmodel_version: tuple[int, ...] | None
    dynamic: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        """Unknown keys are ignored: the tools add some with every release."""
        declared = {str(config[key]) for key in ("checkpoint_format", "format") if config.get(key)} or {"gptq"}
        if config.get("is_marlin_format"):
            declared = {"marlin"}
        if unsupported := declared.difference(gptq.CHECKPOINT_FORMATS):
            raise QtrainError(f"the GPTQ layout {unsupported.pop()!r} is not supported; use a 'gptq' or 'gptq_v2' file")
        if len(declared) > 1:
            raise QtrainError("format and checkpoint_format disagree on 'gptq' or 'gptq_v2'; remove the wrong one")
        if config.get("pack_dtype") not in (None, "int32"):
            raise QtrainError(f"pack_dtype is {config['pack_dtype']!r}, but only int32 words are supported")
        if (bits := config.get("bits")) not in gptq.BIT_WIDTHS:
            raise QtrainError(f"bits is {bits!r}, but the supported GPTQ widths are 2, 3, 4 and 8")

        meta, dynamic = config.get("meta") or {}, config.get("dynamic") or {}
        if not isinstance(meta, dict):
            raise QtrainError(f"meta is {meta!r}, not a JSON object")
        if not isinstance(dynamic, dict) or not all(isinstance(rule or {}, dict) for rule in dynamic.values()):
            raise QtrainError("dynamic must map each pattern to a JSON object")

        version = re.search(r"gptqmodel:(\d+(?:\.\d+)*)", str(meta.get("quantizer")))
        return cls(
            bits=int(config["bits"]),
            group_size=config.get("group_size"),
            act_order=bool(config.get("desc_act")),
            symmetric=bool(config.get("sym")),
            checkpoint_format=declared.pop(),
            file_stem=str(config.get("model_file_base_name") or f"gptq_model-{bits}bit-{config.get('group_size')}g"),
            gptqmodel_version=tuple(map(int, version[1].split("."))) if version else None,
            dynamic=dynamic,
        )

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]:
        require_quick([("dynamic", _expression(key)) for key in self.dynamic], shapes, "match")
        for module, shape in shapes.items():
            if tensors.holds_packed(module, "qweight", "qzeros", "scales"):
                yield module, _read_weight(tensors, module, shape, self)

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        return f"{module}.qweight", words_of(weight)

    def overrides(self, module: str) -> dict[str, Any]:
        return next((rule or {} for key, rule in self.dynamic.items() if re.match(_expression(key), module)), {})


def gptq_config(
    bits: int, group_size: int, dense: list[str], act_order: bool = False, sym: bool = False, damping: float = 0.01
) -> dict[str, Any]:
    """Every reader knows the first layout, but it has no agreed way to store a zero point of 0."""
    return {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "desc_act": act_order,
        "sym": sym,
        "checkpoint_format": "gptq" if sym else "gptq_v2",
        "lm_head": False,
        "pack_dtype": "int32",
        "meta": {"quantizer": [f"qtrain:{metadata.version('qtrain')}"], "damp_percent": damping},
    } | ({"dynamic": {f"-:{_pattern_for(name)}": {} for name in dense}} if dense else {})


def width_multiple(bits: int) -> int:
    """Other readers need codes and zero points to fill whole words."""
    return 32 if bits == 3 else 32 // bits


def rounded_config(model: Rounded) -> dict[str, Any]:
    usual = statistics.mode((form.bits, form.group_size) for form in model.formats.values())
    config = gptq_config(*usual, [name for name in model.dense if name != model.head])
    for name, form in model.formats.items():
        if form.out_features % width_multiple(form.bits) or form.in_features % width_multiple(form.bits):
            raise QtrainError(
                f"{name} is {form.out_features} by {form.in_features}, which at {form.bits} bits does not fill GPTQ's "
                "32-bit words; merge with --format dense"
            )
        if (form.bits, form.group_size) != usual:
            own = {"bits": form.bits, "group_size": form.group_size}
            config.setdefault("dynamic", {})[f"+:{_pattern_for(name)}"] = own
    return config | {"lm_head": model.head in model.formats}


def rounded_tensors(form: GroupedInt, tensors: Sequence[Tensor], dtype: str) -> dict[str, Tensor]:
    words, scales, zeros, groups = form.unsorted(tensors)
    return gptq.write_gptq(unpack(words, form.bits, form.in_features), scales, zeros, groups, form.bits, "gptq_v2")


def _pattern_for(layer: str) -> str:
    """A `*` in its name stands for every expert's number."""
    return r"\d+".join(map(re.escape, layer.split("*"))) + "$"


def _expression(dynamic_key: str) -> str:
    return re.sub(r"^[+-]:", "", dynamic_key)


def _read_weight(tensors: Tensors, module: str, shape: tuple[int, int], settings: GptqSettings) -> Weight:
    """Read `module`, which the model's config says is `[out, in]`."""
    qweight, scales, qzeros = (tensors.take(f"{module}.{name}") for name in ("qweight", "scales", "qzeros"))
    g_idx = tensors.take_optional(f"{module}.g_idx")
    out_features, in_features = shape
    with located(module):
        overrides = settings.overrides(module)
        if (declared := overrides.get("bits", settings.bits)) not in gptq.BIT_WIDTHS:
            raise QtrainError(f"dynamic gives it {declared!r} bits, but the supported GPTQ widths are 2, 3, 4 and 8")
        bits = _bits_from_shape(qweight, shape, int(declared))
        if scales.ndim != 2 or scales.shape[1] != out_features:
            raise QtrainError(f"scales has shape {list(scales.shape)}, not [groups, {out_features}]")
        if g_idx is None or g_idx.numel() == 0:
            if overrides.get("desc_act", settings.act_order) and len(scales) > 1:
                raise QtrainError("g_idx is missing, and with desc_act it cannot be rebuilt")
            if not isinstance(group_size := overrides.get("group_size", settings.group_size), int | None):
                raise QtrainError(f"group_size is {group_size!r}, not a number of inputs or -1")
            g_idx = gptq.sequential_groups(in_features, len(scales), group_size)
        if g_idx.dtype not in (torch.int16, torch.int32, torch.int64):
            raise QtrainError(f"g_idx is {g_idx.dtype}, not a vector of signed integers")
        if g_idx.shape != (in_features,):
            raise QtrainError(f"g_idx has shape {list(g_idx.shape)}, but the layer has {in_features} inputs")

        checkpoint_format = settings.checkpoint_format
        if qzeros.ndim == 2 and (offsets := _old_writer_offsets(settings, bits)):
            qzeros, checkpoint_format = gptq.add_to_words(qzeros, offsets), "gptq_v2"
        weight = gptq.read_gptq(qweight, scales, qzeros, g_idx, bits, checkpoint_format)
        zeros = gptq.zero_points(qzeros, bits, out_features, checkpoint_format)
        if overrides.get("sym", settings.symmetric):
            _require_middle_zero_points(zeros, bits, settings)
        elif checkpoint_format == "gptq" and not settings.gptqmodel_version:
            _refuse_lost_zero_points(qzeros, bits, out_features)
    return weight


def _bits_from_shape(qweight: Tensor, shape: tuple[int, int], declared: int) -> int:
    """The tensors are a better guide than the config, whose per-module rules differ from tool to tool."""
    out_features, in_features = shape
    for bits in (declared, *gptq.BIT_WIDTHS):
        if qweight.shape == (word_count(in_features, bits), out_features):
            return bits
    expected = [word_count(in_features, declared), out_features]
    raise QtrainError(f"qweight has shape {list(qweight.shape)}, but the config implies {expected} at {declared} bits")


def _old_writer_offsets(settings: GptqSettings, bits: int) -> tuple[int, ...] | None:
    """What an old GPTQModel subtracted from v1 words, where today's rule would not undo it."""
    version = settings.gptqmodel_version
    if settings.checkpoint_format != "gptq" or version is None or version >= (7, 3, 2):
        return None
    # These releases used the offset of the top-level width for every module, whatever its own.
    if settings.bits != 3:
        return gptq.V1_WORD_OFFSETS[settings.bits]
    if version < (7,):
        return _OLD_3_BIT_OFFSETS
    if bits != 3:
        raise QtrainError(f"GPTQModel before 7.3.2 garbled {bits}-bit zero points in 3-bit files; quantize it again")
    return None


def _require_middle_zero_points(zeros: Tensor, bits: int, settings: GptqSettings) -> None:
    middle = 2 ** (bits - 1)
    if (zeros != middle).any():
        raise QtrainError(
            f"the config says sym: true, so every zero point must be {middle}, but qzeros read as "
            f"{settings.checkpoint_format!r} gives {int(zeros[zeros != middle][0])}; "
            "check sym and checkpoint_format ('gptq' or 'gptq_v2') in the config"
        )


def _refuse_lost_zero_points(qzeros: Tensor, bits: int, out_features: int) -> None:
    """AutoGPTQ stores a zero point of 0 as a -1 of 32 bits, which sets every higher bit of its word. Where a 0 is
    followed by anything else, another tool packed the layer."""
    starts, ones = torch.arange(out_features) * bits, 2**bits - 1
    from_each_field_up = qzeros[:, starts // 32] >> (starts % 32).int()
    is_zero_below_others = (from_each_field_up & ones == ones) & (starts % 32 + bits < 32)
    if is_zero_below_others.any() and (from_each_field_up[is_zero_below_others] == -1).all():
        raise QtrainError(
            "AutoGPTQ overwrote the zero points that follow a 0 as it saved qzeros, so these weights are wrong in any "
            "reader; use a symmetric or 'gptq_v2' checkpoint, or the dense one. If GPTQModel wrote this one, name its "
            'release in the config, as in "meta": {"quantizer": ["gptqmodel:7.7.0"]}'
        )
