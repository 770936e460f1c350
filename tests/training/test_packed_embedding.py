from types import SimpleNamespace

import peft
import pytest
import torch

import qtrain
from qtrain.training.adapter_files import load_adapter
from qtrain.training.adapters import untrained_tokens
from support.gguf_files import gguf, write_gguf
from support.models import assert_same_gradients, loss_and_gradients, random_ids, with_adapters
from support.tokenizer import tiny_tokenizer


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


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_rows_of_packed_tables_get_the_dense_models_gradients(tied, fused, tmp_path, device):
    dense = write_gguf(tmp_path / "m.gguf", tie_word_embeddings=tied)
    rows = {name: [1, 2] for name in ["embed_tokens", "lm_head"][: 1 if tied else 2]}
    packed = qtrain.load(tmp_path / "m.gguf", dtype="float32", device=device)
    model, dense = with_adapters(packed, dense, trainable_token_indices=rows)
    if fused:
        qtrain.optimize(model)
    ids = random_ids()
    ids[:, 3:5] = torch.tensor([1, 2])
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))


@pytest.mark.parametrize(("apart", "found"), [(0.02, [1, 2]), (0.15, [])], ids=["never learnt", "learnt"])
@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_0"])
def test_rounding_does_not_hide_that_two_tokens_are_alike(kind, apart, found, tmp_path):
    def pair_chat_tokens(tensors):
        stored, stored_type = tensors["token_embd.weight"]
        pair = torch.randn(512) + apart / 2**0.5 * torch.randn(2, 512)
        stored[1:3] = gguf.quantize(pair.numpy(), stored_type)

    write_gguf(tmp_path / "m.gguf", kinds={}, kind=kind, edit=pair_chat_tokens, hidden_size=512)
    base = qtrain.load(tmp_path / "m.gguf", device="cpu")
    assert untrained_tokens(base, tiny_tokenizer(), [SimpleNamespace(ids=[1, 40, 2])]) == found
