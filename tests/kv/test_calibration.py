import pytest
import torch

import qtrain
from qtrain import QtrainError
from qtrain.kv import ProductQuantizer, calibration, kmeans
from support.compare import relative_error
from support.kv import rope_parameters
from support.models import random_ids, tiny_model, twins, with_adapters


def fit(pieces, weights, entries, iterations=10):
    return kmeans.fit(pieces, weights, entries, iterations, torch.Generator().manual_seed(0))


def test_kmeans_finds_each_groups_weighted_means(any_device):
    corners = 20 * torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 2)
    clusters = (corners[:, None] * torch.tensor([1, 2, 3]).view(3, 1, 1, 1) + torch.randn(3, 4, 25, 2)).to(any_device)
    weights = torch.rand(3, 4, 25, device=any_device) ** 4 + 0.01
    means = (clusters * weights[..., None]).sum(2) / weights.sum(2, keepdim=True)
    centres = fit(clusters.flatten(1, 2), weights.flatten(1), 4, iterations=2)
    assert centres.dtype == torch.float16
    assert (means[:, :, None] - centres[:, None]).abs().amax(3).amin(2).max() <= 2**-6  # half a step of float16


def test_kmeans_restarts_empty_clusters(device, monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda *size, generator: torch.zeros(size))  # every draw takes the first piece
    pieces = torch.arange(8.0, device=device).square().view(1, 8, 1)
    assert not fit(pieces, torch.ones(1, 8, device=device), 8, iterations=0).any()
    assert torch.equal(fit(pieces, torch.ones(1, 8, device=device), 8).float().sort(1).values, pieces)


def test_kmeans_takes_fewer_distinct_pieces_than_entries(device):
    """As the first layer has, whose keys depend on the token alone."""
    pieces = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device).repeat(1, 20, 1)
    centres = fit(pieces, torch.ones(1, 40, device=device), 16)
    assert torch.equal(centres[0].float().unique(dim=0), pieces[0, :2])


@pytest.mark.parametrize(("family", "rope"), [("llama", "yarn"), ("qwen3", "llama3"), ("mistral", "default")])
def test_samples_are_the_keys_before_rope_weighted_by_their_squared_gradients(family, rope, tmp_path, device):
    model, dense = with_adapters(*twins(tmp_path, family, device=device, rope_parameters=rope_parameters(rope)))
    model, ids, outputs = qtrain.optimize(model).eval(), random_ids(1, 12), []
    for layer in dense.base_model.model.model.layers:
        for module in (getattr(layer.self_attn, "k_norm", layer.self_attn.k_proj), layer.self_attn.v_proj):
            module.register_forward_hook(lambda _, __, output: outputs.append(output))
    grads = torch.autograd.grad(dense(input_ids=ids, labels=ids).loss, outputs)

    samples = calibration._record(model.base_model.model, ids[0], channels=4)
    for (pieces, weights), output, grad in zip(samples, outputs, grads, strict=True):
        expected, grad = (x.detach().reshape(12, -1, 4)[1:].transpose(0, 1) for x in (output, grad))
        fisher = grad.square().sum(2)
        assert relative_error(pieces, expected) < 5e-4
        assert relative_error(weights.float() / weights.float().mean(), fisher / fisher.mean()) < 5e-3
    assert all(parameter.grad is None for parameter in model.parameters())


def test_more_bits_code_unseen_keys_better(device):
    model, keys, errors = tiny_model().to(device), [], []
    model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda _, __, output: keys.append(output.detach()))
    model(random_ids(1, 100).to(device))
    for bits in (1, 2, 4):
        codebooks = calibration.calibrate(model, [*random_ids(8, 100), random_ids(1, 1)[0]], bits, iterations=3)
        assert codebooks.keys.shape == codebooks.values.shape == (2, 8 * bits, 256, 8 // bits)
        quantizer = ProductQuantizer(codebooks.keys[1].to(device), 32)
        errors.append(relative_error(quantizer.decode(quantizer.encode(keys[0])), keys[0]))
    assert 0.75 > errors[0] > 1.5 * errors[1] > 4 * errors[2]


def test_codebooks_serve_the_pieces_that_the_loss_depends_on(monkeypatch):
    model, windows = tiny_model(), list(random_ids(1, 1000))
    pieces, weights = calibration._record(model, windows[0], channels=8)[-1]

    def weighted_error():
        values = calibration.calibrate(model, windows, 1, iterations=3).values[-1]
        return (torch.cdist(pieces.float(), values.float()).amin(2).square() * weights).sum()

    own, weighted_fit = weighted_error(), kmeans.fit
    monkeypatch.setattr(kmeans, "fit", lambda pieces, weights, *rest: weighted_fit(pieces, weights**0, *rest))
    assert own < 0.75 * weighted_error()


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("cohere", {}, "layer 0 does not rotate its keys as Llama does"),
        ("gemma2", {}, "caps its scores"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "layer 1 does not rotate"),
        ("llama", {"head_dim": 24}, "groups of 8 channels must be a power of two that divides half a head of 24"),
    ],
)
def test_another_kind_of_key_is_refused(family, options, message):
    with pytest.raises(QtrainError, match=message):
        calibration.calibrate(tiny_model(family, **options), list(random_ids(3, 100)), 1, 1)


def test_values_beyond_float16_are_refused():
    model = tiny_model()
    model.model.layers[1].self_attn.v_proj.weight.data *= 1e6
    with pytest.raises(QtrainError, match="layer 1's values or their gradients are not finite, or too large"):
        calibration.calibrate(model, list(random_ids(3, 100)), 2, 1)
