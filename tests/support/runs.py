"""A tiny checkpoint with a tokenizer, some data, and the command line."""

import json

import pytest
from safetensors.torch import load_file

from qtrain.cli import main
from support.compare import relative_error
from support.gptq import write_gptq_folder
from support.models import tiny_model
from support.tokenizer import tiny_tokenizer


def write_model(folder, family="llama", gptq=True, **options):
    """Returns the dense twin."""
    dense = tiny_model(family, **options)
    if gptq:
        write_gptq_folder(dense, folder)
    else:
        dense.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return dense


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sums(count):
    """Answers differ in length, so a mean of means would show."""
    return [{"question": f"{n} + {n}?", "answer": f"{2 * n}" + " yes" * (n % 5)} for n in range(count)]


def flags(**settings):
    return [text for name, value in settings.items() for text in (f"--{name}", str(value))]


def qtrain_command(command, *bare_flags, **settings):
    main([command, *bare_flags, *flags(**settings)])


def adapter_bytes(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


def names_in(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def metrics(folder, key="loss"):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


def adapter_of(folder):
    return load_file(folder / "adapter_model.safetensors")


def assert_same_run(folder, expected, tolerance=1e-4):
    for key in ("loss", "grad_norm"):
        assert metrics(folder, key) == pytest.approx(metrics(expected, key), rel=tolerance)
    evaluations = metrics(expected, "eval_loss")
    assert {step: metrics(folder, "eval_loss")[step] for step in evaluations} == pytest.approx(
        evaluations, rel=tolerance
    )
    adapter = adapter_of(folder)
    assert adapter.keys() == adapter_of(expected).keys()
    for name, tensor in adapter_of(expected).items():
        assert adapter[name].shape == tensor.shape and relative_error(adapter[name], tensor) < 10 * tolerance, name
