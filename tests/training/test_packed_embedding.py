import peft
import pytest
import torch

import qtrain
from qtrain.training.adapter_files import load_adapter
from support.gguf_files import write_gguf


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Could not find a config")
@pytest.mark.parametrize("load", [load_adapter, peft.PeftModel.from_pretrained])
def test_an_adapter_from_another_quantization_leaves_the_base_alone(load, tmp_path):
    """PEFT saves an adapted embedding's own tensors, and these two types' have the same shapes."""
    for kind in ("Q4_0", "Q4_1"):
        write_gguf(tmp_path / f"{kind}.gguf", kinds={}, kind=kind)
    first, second = (qtrain.load(tmp_path / f"{kind}.gguf", device="cpu") for kind in ("Q4_0", "Q4_1"))
    peft.get_peft_model(first, peft.LoraConfig(target_modules=["embed_tokens", "lm_head"])).save_pretrained(tmp_path)
    layers = [second.model.embed_tokens, second.lm_head]
    before = [layer.dequantize() for layer in layers]
    load(second, str(tmp_path))
    assert all(torch.equal(layer.dequantize(), weight) for layer, weight in zip(layers, before, strict=True))
