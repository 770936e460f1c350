"""What vLLM asks of a quantized checkpoint, as read from its source. Whether it knows the family is another matter."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from qtrain.checkpoints.bitsandbytes import BitsandbytesSettings
from qtrain.checkpoints.compressed_tensors import CompressedTensorsSettings
from qtrain.checkpoints.compressed_writer import Schemes
from qtrain.checkpoints.gptq import GptqSettings, width_multiple
from qtrain.checkpoints.quantization import Quantization
from qtrain.checkpoints.quip_for_all import QuipForAllSettings
from qtrain.checkpoints.quip_official import OfficialQuipSettings
from qtrain.checkpoints.tensors import Shapes

VLLM = "vLLM 0.36"

_BITS, _GROUP_SIZES = (4, 8), (32, 64, 128)  # Marlin's
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_OTHER_BITS = "its GPTQ reader takes only 4 and 8 bits"
_SCATTERED = "it does not take groups that act-order has scattered"


def why_not_compressed(schemes: Schemes, shapes: Shapes) -> str | None:
    """Why vLLM would not load these layers from compressed-tensors. `shapes` has those that are quantized."""
    for name, (outputs, inputs) in shapes.items():
        scheme = schemes[name]
        assert scheme is not None
        if scheme.bits not in _BITS:
            return _OTHER_BITS
        if scheme.group_size not in (-1, *_GROUP_SIZES):
            odd = next((f"the {n} inputs of {own}" for own, (_, n) in shapes.items() if n % min(_GROUP_SIZES)), None)
            return f"it needs groups of 32, 64 or 128 inputs, and none of those divides {odd or 'the group size'}"
        if outputs % width_multiple(scheme.bits) or inputs % width_multiple(scheme.bits):
            return f"{name} is {outputs} by {inputs}, which does not fill 32-bit words"
        if name.endswith(".*.gate_up_proj"):
            return f"it reads gate and up as two layers, and {name} interleaves them"
        has_marlin = outputs % 128 == 0 and (scheme.bits == 4 or scheme.symmetric)
        if name.endswith((".*.down_proj", ".*.w2")) and scheme.group_size < 0 and not has_marlin:
            return f"it has no kernel for {name} without groups"
    return _why_not_fused(schemes)


def why_not_block_fp8(shapes: Shapes, dense: Iterable[str], block_rows: int) -> str | None:
    """No block may hold rows of two layers that vLLM fuses."""
    for names in _fused_layers(shapes):
        if odd := next((name for name in names[:-1] if shapes[name][0] % block_rows), None):
            return f"it fuses {odd} with {names[-1]}, and its {shapes[odd][0]} outputs end within a block of FP8"
    return _why_not_fused(dict.fromkeys(dense, False) | dict.fromkeys(shapes, True))


def why_not_settings(settings: Quantization | None) -> str | None:
    """What makes vLLM refuse a checkpoint, whatever its layers are."""
    match settings:
        case BitsandbytesSettings():
            return "it has no reader of its own for bitsandbytes"
        case QuipForAllSettings() | OfficialQuipSettings():
            return "it has no reader for QuIP#"
        case GptqSettings() if settings.bits not in _BITS:
            return _OTHER_BITS
        case GptqSettings(symmetric=False):
            return "its GPTQ reader takes only symmetric codes"
        case GptqSettings(act_order=True) if settings.group_size != -1:
            return _SCATTERED
        case CompressedTensorsSettings() if any(layout.act_order for layout in settings.layouts):
            return _SCATTERED
    return None


def refusal(reason: str) -> str:
    return f"{VLLM} will not load this folder: {reason}."


def _why_not_fused(kinds: Mapping[str, object]) -> str | None:
    for first, *others in _fused_layers(kinds):
        if other := next((name for name in others if kinds[name] != kinds[first]), None):
            return f"it fuses {first} with {other}, which are not quantized alike"
    return None


def _fused_layers(layers: Iterable[str]) -> list[list[str]]:
    """Those that vLLM joins into one, as it does all of a layer's experts."""
    joined = defaultdict(list)
    for name in layers:
        parent, _, own = name.rpartition(".")
        whole = () if parent.endswith(".*") else next((names for names in _FUSED if own in names), (own,))
        joined[parent, whole].append(name)
    return list(joined.values())
