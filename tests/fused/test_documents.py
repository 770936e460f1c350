"""Packed and padded batches against the same sequences run one at a time."""

import pytest
import torch

import qtrain
from qtrain import QtrainError
from support.cases import crossed
from support.compare import relative_error
from support.models import FUSED_FAMILIES, joined, loss_and_gradients, random_ids, twins, with_adapters

PRECISIONS = [(torch.float32, 2e-5), (torch.float16, 0.01), (torch.bfloat16, 0.06)]


@pytest.mark.parametrize(("family", "precision"), crossed(FUSED_FAMILIES, PRECISIONS), ids=str)
@pytest.mark.parametrize("all_ones_mask", [False, True])
def test_packed_documents_neither_see_nor_predict_each_other(family, precision, all_ones_mask, device, tmp_path):
    dtype, tolerance = precision
    model, dense = with_adapters(*twins(tmp_path, family, device=device, dtype=dtype))
    model, ids, lengths = qtrain.optimize(model), random_ids(2, 12), [3, 9, 1, 7, 4]
    documents = [document[None] for document in ids.flatten().split(lengths)]
    inputs = {"input_ids": ids, "position_ids": torch.cat([torch.arange(n) for n in lengths]).view(2, 12)}
    inputs |= {"attention_mask": torch.ones_like(ids)} if all_ones_mask else {}

    with torch.no_grad():
        logits = model(**{name: value.to(device) for name, value in inputs.items()}).logits
        assert relative_error(logits.flatten(0, 1), torch.cat([dense(d).logits[0] for d in documents])) < tolerance

    targets = sum(lengths) - len(lengths)
    alone = [loss_and_gradients(dense, input_ids=d, num_items_in_batch=targets) for d in documents]
    loss, gradients = loss_and_gradients(model, **inputs)
    assert relative_error(loss, sum(part for part, _ in alone)) < tolerance
    assert relative_error(joined(gradients), sum(joined(part) for _, part in alone)) < tolerance


@pytest.mark.parametrize(("precision", "side"), crossed(PRECISIONS, ["left", "right"]), ids=str)
@pytest.mark.parametrize("optimized", [False, True])
def test_padding_leaves_real_tokens_alone(precision, side, optimized, device, tmp_path):
    dtype, tolerance = precision
    model, dense = with_adapters(*twins(tmp_path, device=device, dtype=dtype))
    model, ids = qtrain.optimize(model) if optimized else model, random_ids(2, 5)
    real = torch.tensor([[0, 0, 0, 0, 1], [1, 1, 1, 1, 1]], dtype=torch.bool)
    real = real if side == "left" else real.flip(1)

    with torch.no_grad():
        logits = model(ids.to(device), attention_mask=real.long().to(device)).logits.cpu()
        assert logits.isfinite().all()
        for row in range(2):
            assert relative_error(logits[row, real[row]], dense(ids[row, real[row]][None]).logits[0]) < tolerance
    labels = ids.masked_fill(~real | (real.cumsum(1) == 1), -100)
    _, gradients = loss_and_gradients(model, input_ids=ids, attention_mask=real.long(), labels=labels)
    assert relative_error(joined(gradients), joined(loss_and_gradients(dense, input_ids=ids[1:])[1])) < tolerance


@pytest.mark.parametrize("mask", [torch.tensor([[1, 1, 0, 1, 1]]), torch.ones(1, 1, 5, 5, dtype=torch.bool)])
def test_any_other_mask_is_honoured(mask, tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    ids = random_ids(1, 5)
    actual, expected = (m(ids, attention_mask=mask).logits for m in (qtrain.optimize(model), dense))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_a_cache_cannot_join_packed_documents_in_silence(tmp_path):
    model = qtrain.optimize(twins(tmp_path)[0])
    with pytest.raises(QtrainError, match="packed sequences would see each other"):
        model(random_ids(1, 6), position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]), use_cache=True)


def test_positions_that_skip_ahead_are_one_document(tmp_path):
    model, dense = twins(tmp_path)
    inputs = {"position_ids": torch.tensor([[0, 1, 2, 10, 11]]), "attention_mask": torch.ones(1, 5, dtype=torch.long)}
    ids = random_ids(1, 5)
    torch.testing.assert_close(*(m(ids, **inputs).logits for m in (qtrain.optimize(model), dense)), atol=1e-4, rtol=0)
