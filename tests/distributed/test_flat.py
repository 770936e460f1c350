"""One tensor for a layer's packed weights, as a wrapper gathers and frees it."""

import pytest
import torch

from qtrain.distributed.flat import flattened_layers
from support.models import MIXED_GROUP, random_ids, twins

CPU = torch.device("cpu")


@pytest.fixture
def model(tmp_path):
    return twins(tmp_path, "llama", MIXED_GROUP)[0]


def test_the_modules_follow_the_words(model):
    ids = random_ids()
    expected, layers = model(ids).logits, list(flattened_layers(model, CPU))
    for layer in layers:
        assert [name for name, x in layer.named_parameters() if not x.is_floating_point()] == ["packed.words"]
        assert not layer.mlp.up_proj.first_tensor.untyped_storage().nbytes()
        words = layer.packed.words
        words.data = torch.cat([words.new_ones(64), words.data])[64:]
    assert torch.equal(model(ids).logits, expected)
    layers[0].packed.words.data = torch.empty(0, dtype=torch.int32)
    assert not layers[0].mlp.up_proj.first_tensor.untyped_storage().nbytes()


def test_a_layer_inside_another_is_no_unit_and_a_shared_weight_stays_a_parameter(model):
    first, second = model.model.layers
    model._no_split_modules, second.mlp.up_proj = ["LlamaDecoderLayer", "LlamaMLP"], first.mlp.up_proj
    assert list(flattened_layers(model, CPU)) == [first, second]
    assert list(first.mlp.up_proj.parameters()) and not list(first.mlp.down_proj.parameters())
