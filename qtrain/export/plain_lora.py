"""Other tools' adapters are pairs of factors, and no more."""

from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer

from qtrain.errors import QtrainError

WAY_OUT = "write a whole model with the adapter merged, as `qtrain merge` does"
_BEYOND_LORA = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "modules_to_save": "modules trained in full (modules_to_save)",
    "trainable_token_indices": "trained token embeddings (trainable_token_indices)",
    "lora_bias": "a bias in LoRA's B (lora_bias)",
    "layer_replication": "repeated layers (layer_replication)",
}
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights


def plain_adapter(model: PeftModel, kind: str) -> str:
    """The active adapter's name, if it is no more than that. `kind` names what is being written."""
    if reason := why_not_plain(model, kind):
        raise QtrainError(reason)
    return model.active_adapters[0]


def why_not_plain(model: PeftModel, kind: str) -> str | None:
    if len(names := model.active_adapters if isinstance(model, PeftModel) else []) != 1:
        return f"{kind} holds one adapter, but the model has {len(names)} active"
    if not isinstance(config := model.peft_config[names[0]], LoraConfig) or config.peft_type != "LORA":
        return f"{kind} cannot hold an adapter of the type {config.peft_type.value}; {WAY_OUT}"
    extras = [feature for setting, feature in _BEYOND_LORA.items() if getattr(config, setting)]
    if config.bias != "none":
        extras.append(f"trained biases (bias={config.bias!r})")
    if config.init_lora_weights not in _HARMLESS_STARTS:
        extras.append(f"a change to the base (init_lora_weights={config.init_lora_weights!r})")
    if extras:
        return f"{kind} cannot hold {' or '.join(extras)}; {WAY_OUT}"
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and (variant := layer.lora_variant.get(names[0])):
            return f"{kind} cannot hold PEFT's {type(variant).__name__}; {WAY_OUT}"
    return None
