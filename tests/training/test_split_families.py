"""The trainer splits the rows of mixtures and hybrids while it shards them, and learns what one process does."""

import pytest
from safetensors.torch import load_file

from support.cases import SLOW
from support.compare import relative_error
from support.experts import tiny_mixture
from support.runs import metrics, sums, write_rows
from support.tokenizer import tiny_tokenizer
from support.watched import train_on_ranks


@SLOW
@pytest.mark.parametrize(
    ("family", "config"), [("gpt_oss", "zero3"), ("qwen3_5_moe_text", "fsdp2"), ("gemma4_text", "fsdp2")]
)
def test_two_ranks_learn_what_one_process_does(family, config, train, tmp_path):
    tiny_mixture(family).save_pretrained(folder := tmp_path / family)
    tiny_tokenizer().save_pretrained(folder)
    settings = {"model": folder, "data": write_rows(tmp_path / "rows.jsonl", sums(9)), "quantize": "int4"}
    settings |= {"lora_rank": 4, "learning_rate": 1e-3, "max_length": 63, "max_steps": 3, "sample_tokens": 2}
    settings |= {"packing": True, "gradient_checkpointing": True, "batch_size": 2}
    train_on_ranks(config, **settings, sequence_parallel=2, sp_codec="none", output_dir=(two := tmp_path / "two"))
    one = train("one", **settings)

    assert all(metrics(two, "bytes_sent").values())
    for key in ("loss", "grad_norm"):
        assert metrics(two, key) == pytest.approx(metrics(one, key), rel=1e-4)
    actual, expected = (load_file(run / "adapter_model.safetensors") for run in (two, one))
    for name, tensor in expected.items():
        assert relative_error(actual[name], tensor) < 1e-3, name
