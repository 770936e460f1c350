"""Trains every causal family that transformers can make tiny, and checks it against stock PEFT over a dense twin.

    python recipes/benchmarks/sweep_models.py [FAMILY ...] > table.md

It ends with the table of docs/models.md, and exits with 1 if any gradient is wrong or any document leaks.
"""

import argparse
import contextlib
import copy
import io
import sys
import tempfile
import warnings
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import qtrain
from qtrain.checkpoints.skeleton import out_by_in, refuse_experts
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.engine.simulated_ranks import on_simulated_ranks
from qtrain.errors import first_line
from qtrain.layers.experts.packed import dequantized
from qtrain.layers.experts.stacks import is_experts, projection_names
from qtrain.layers.matmul.eight_bit import Rotated8Bit
from tiny_models import WRAPPERS, causal_families, tiny_config

TOLERANCE = 2e-4  # of each adapter's gradient, in float32
LENGTHS = ((11, 3, 10), (7, 17))  # of the documents in each packed row; not the proof's own
RANKS = 5  # which divides neither the rows nor the heads


class Finding(NamedTuple):
    error: float  # the worst adapter's, over every batch that it accepted
    packs: bool
    cosine: float | None  # of the int8 gradient, if the linears ran in 8 bits
    has_attention: bool
    has_loss: bool
    drops_padding: bool
    splits: bool
    shares: bool
    shortfalls: list[str]


def dense_model(family: str) -> Any:
    """With random norms and biases, since ones and zeros would hide mistakes."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageTextToText if family in WRAPPERS else transformers.AutoModelForCausalLM
    model = auto.from_config(tiny_config(family), dtype=torch.float32, attn_implementation="eager")
    model.set_experts_implementation("eager")
    for parameter in model.parameters():
        spread = 0.2 * min(1.0, float(parameter.data.abs().max()) or 1.0) if parameter.ndim == 1 else 0.05
        parameter.data += spread * torch.randn_like(parameter)
    return model


def twins(dense: Any, device: Any = "cpu", dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    """The model as qtrain rounds and loads it, and the stock one with those weights. Both get the same adapters."""
    with tempfile.TemporaryDirectory() as folder:
        dense.save_pretrained(folder)
        model = qtrain.load(folder, quantize="int4", device=device, dtype=dtype)
    paths = [path for path, module in model.named_modules() if isinstance(module, qtrain.QuantLinear)]
    for path in paths:
        linear = dense.get_submodule(path)
        out_by_in(linear, linear.weight.data).copy_(model.get_submodule(path).dequantize(torch.float32))
    targets = [path for path in paths if not path.endswith(("mixer.out_proj", "mamba.out_proj"))]  # PEFT refuses those
    experts = {path: module for path, module in model.named_modules() if is_experts(module)}
    stacks = {f"{path}.{name}": (module, name) for path, module in experts.items() for name in projection_names(module)}
    for path, place in stacks.items():
        dense.get_parameter(path).data.copy_(dequantized(*place, torch.float32))
    lora = partial(peft.LoraConfig, r=4, target_modules=targets, target_parameters=list(stacks) or None)
    model, dense = (peft.get_peft_model(each, lora()) for each in (model, dense))
    for name, weight in trained(dense).items():
        weight.data += 0.05 * torch.randn_like(weight)
        model.get_parameter(name).data.copy_(weight)
    return model.train(), dense.train()


def trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def gradients(model: nn.Module, *batches: dict[str, Tensor], shift: int = 1) -> dict[str, Tensor]:
    """Of the mean loss over all their targets."""
    model.zero_grad()
    counts = [int((batch["labels"][:, shift:] >= 0).sum()) for batch in batches]
    for batch, count in zip(batches, counts, strict=True):
        (model(**batch, use_cache=False).loss * count / sum(counts)).backward()
    return {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in trained(model).items()}


def split_gradients(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """The mean of the ranks'."""
    copies = [copy.deepcopy(model) for _ in range(RANKS)]

    def as_rank(group: Any) -> dict[str, Tensor]:
        with mock.patch.object(engine_of(copies[group.rank]), "sequence_group", group):
            return gradients(copies[group.rank], batch)

    ranks = on_simulated_ranks(RANKS, as_rank)
    return {name: torch.stack([rank[name] for rank in ranks]).mean(0) for name in ranks[0]}


def sampling_error(model: Any, dense: Any, ids: Tensor, mask: Tensor) -> float:
    """Of `generate`'s logits, against one pass of the dense model over each row. The rows come twice."""
    seen: list[Tensor] = []

    def note(_: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores.clone())
        return scores

    options = dict.fromkeys(["eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"])
    inputs = {"input_ids": ids.repeat(2, 1), "attention_mask": mask.repeat(2, 1), "use_cache": True}
    rows = model.eval().generate(**inputs, **options, max_new_tokens=5, do_sample=False, logits_processor=[note])
    model.train()
    texts = [row[None, int((own == 0).sum()) : -1] for row, own in zip(rows, mask.repeat(2, 1), strict=True)]
    expected = torch.cat([dense(input_ids=text, use_cache=False).logits[:, -5:].detach() for text in texts])
    return worst_error({"": torch.stack(seen, dim=1)}, {"": expected})


def worst_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    floor = 1e-3 * max(float(each.norm()) for each in expected.values())
    errors = [(actual[name] - each).norm() / each.norm().clamp(min=floor) for name, each in expected.items()]
    return float(torch.stack(errors).max())


def examine(stock: Any) -> Finding:
    model, dense = twins(stock)
    ids = torch.randint(10, 250, (len(LENGTHS), sum(LENGTHS[0])))
    mask = torch.ones_like(ids)
    mask[0, -mask.shape[1] // 3 :] = 0  # enough to be dropped
    padded = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in LENGTHS])
    packed = {"input_ids": ids, "position_ids": positions, "labels": ids}
    documents = ids.view(1, -1).split([length for row in LENGTHS for length in row], dim=1)

    expected = gradients(dense, padded)
    with warnings.catch_warnings(record=True, action="always") as said:
        qtrain.optimize(model)
    errors = [worst_error(gradients(model, padded), expected)]
    if not (engine := engine_of(model)):
        return Finding(
            errors[0], False, None, False, False, False, False, False, [str(warning.message) for warning in said]
        )
    report = engine.report()
    MemoryPlan(0, len(engine.layers), 0, tile=20).apply(engine)
    errors.append(worst_error(gradients(model, padded), expected))
    with mock.patch.object(engine, "fusion", engine.fusion._replace(drops_padding=False)):
        errors.append(worst_error(gradients(model, padded), expected))
    alike = padded | {"input_ids": torch.cat([ids[:1, :9].expand(len(ids), -1), ids[:, 9:]], dim=1)}
    errors.append(worst_error(gradients(model, alike), gradients(dense, alike)))
    if shares := engine.fusion.shares_prefixes:
        errors.append(sampling_error(model, dense, alike["input_ids"][:, :12], mask[:, -12:].flip(1)))
    if splits := not engine.why_not_split():
        errors.append(worst_error(split_gradients(model, padded), expected))
    try:
        actual = gradients(model, packed)
    except qtrain.QtrainError:
        assert not report.packs
    else:
        alone = [{"input_ids": document, "labels": document} for document in documents]
        apart = gradients(dense, *alone, shift=int(engine.fusion.shifts_labels))
        errors.append(worst_error(actual, apart))
        if splits:
            errors.append(worst_error(split_gradients(model, packed), apart))

    with contextlib.redirect_stderr(io.StringIO()):  # what the trainer does besides must not fail
        engine.estimate_memory(1024, 1024)
        errors.append(worst_error(gradients(qtrain.optimize(model, "auto"), padded), expected))

    rounded = gradients(qtrain.optimize(model, "int8"), padded)
    first, second = (torch.cat([part.flatten() for part in each.values()]) for each in (rounded, expected))
    cosine = F.cosine_similarity(first, second, dim=0)
    is_8_bit = Rotated8Bit in engine.report().matmuls.values()
    traits = ("attention" in report.fused, "loss" in report.fused, engine.fusion.drops_padding, splits, shares)
    return Finding(max(errors), report.packs, float(cosine) if is_8_bit else None, *traits, report.shortfalls)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=causal_families())
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    findings, others = {}, {}
    for family in parser.parse_args().families:
        try:
            refuse_experts(stock := dense_model(family))
            ids = torch.randint(10, 250, (2, 8))
            stock(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, use_cache=False).loss.backward()
        except Exception as error:  # noqa: BLE001  qtrain refuses it, or it is no text decoder, or none that is tiny
            print(f"{family}: left out: {first_line(error)}", file=sys.stderr)
            continue
        try:
            findings[family] = examine(stock)
        except Exception as error:  # noqa: BLE001
            others[family] = f"{type(error).__name__}: {first_line(error)}"
        print(f"{family}: {findings.get(family) or others[family]}", file=sys.stderr, flush=True)

    rows: dict[tuple[bool, ...], list[str]] = {}
    for family, found in findings.items():
        rows.setdefault((found.packs, found.cosine is not None, found.has_attention, found.has_loss), []).append(family)
    print("| Packs | 8 bits | Our attention | Fused loss | Families |\n|---|---|---|---|---|")
    for traits, families in sorted(rows.items(), reverse=True):
        print("|", " | ".join("Yes" if trait else "No" for trait in traits), "|", ", ".join(families), "|")
    wrong = [family for family, found in findings.items() if not found.error < TOLERANCE]
    both = sum(found.packs and found.cosine is not None for found in findings.values())
    print(f"\n{both} of {len(findings) + len(others)} pack and multiply in 8 bits. Wrong: {wrong}. Raised: {others}.")
    padded = [family for family, found in findings.items() if found.has_attention and not found.drops_padding]
    print(f"With our attention, these keep their padding: {padded}.")
    apart = [family for family, found in findings.items() if found.has_attention and not found.shares]
    print(f"{sum(found.shares for found in findings.values())} share prefixes. With our attention, not: {apart}.")
    whole = [family for family, found in findings.items() if found.has_attention and not found.splits]
    print(f"{sum(found.splits for found in findings.values())} split their rows. With our attention, not: {whole}.")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
