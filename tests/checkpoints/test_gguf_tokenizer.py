import json

import pytest
from transformers import AutoTokenizer

from qtrain.checkpoints.gguf import GgufCheckpoint
from qtrain.errors import QtrainError
from support.gguf_files import byte_pair_fields, needs, run, write_gguf
from support.models import VOCABULARY
from support.tokenizer import CHATML

# With these, each way of cutting words gives other tokens. No merge makes "no".
MERGES = [("1", "2"), ("12", "3"), ("123", "4"), ("Ġ", "Ġ"), ("a", "B"), ("'", "S"), (".", "Ċ"), ("Ċ", "/"), ("(", "a")]
TEXT = "yes 1234  5 aB IT'S.\n/(a\n\nno <|im_end|> é中<s>\t yes  "
PIECES = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0, "▁ab": -4.0, "▁▁": -5.0}


def sentencepiece_fields():
    special, bytes_ = ["<unk>", "<s>", "</s>", "<think>"], [f"<0x{byte:02X}>" for byte in range(256)]
    spare = [f"[PAD{index}]" for index in range(VOCABULARY - 260 - len(PIECES))]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.tokens": [*special, *bytes_, *PIECES, *spare],
        "tokenizer.ggml.scores": [0.0] * 260 + list(PIECES.values()) + [0.0] * len(spare),
        "tokenizer.ggml.token_type": [2, 3, 3, 4] + [6] * 256 + [1] * len(PIECES) + [5] * len(spare),
        "tokenizer.ggml.merges": None,
        "tokenizer.ggml.bos_token_id": None,
    }


def gemma_fields(model):
    """Gemma 3's converter makes runs of spaces into added tokens. Gemma 4's lists the merges, and gives no scores."""
    pieces = ["▁", "a", "b", "c", "\n", "bc", "ab", "▁a", "▁ab", "\n\n", "a\n", "  " if model == "llama" else "▁▁"]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<turn|>", "<think>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256) if byte != 10), *pieces]
    spare = [f"[PAD{index}]" for index in range(len(tokens), VOCABULARY)]
    types = [3] * 5 + [4] + [6] * 255 + [4 if piece == "  " else 1 for piece in pieces] + [5] * len(spare)
    merges = ["a \n", "b c", "a b", "▁ a", "▁a b", "▁ ab", "\n \n", "▁ ▁"]
    return {
        "tokenizer.ggml.model": model,
        "tokenizer.ggml.pre": "default" if model == "llama" else None,
        "tokenizer.ggml.tokens": tokens + spare,
        "tokenizer.ggml.scores": [-float(index) if model == "llama" else -1000.0 for index in range(VOCABULARY)],
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": None if model == "llama" else merges,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.ggml.add_bos_token": model == "llama",
    } | {f"tokenizer.ggml.{role}_token_id": index for index, role in enumerate(["padding", "eos", "bos", "unknown"])}


def byte_pairs(splitting):
    return byte_pair_fields(MERGES, ["no"]) | {"tokenizer.ggml.pre": splitting}


def tokenizer_of(folder, metadata):
    write_gguf(folder / "m.gguf", metadata=metadata, num_hidden_layers=1)
    return GgufCheckpoint(folder / "m.gguf").tokenizer()


@pytest.mark.parametrize(
    ("splitting", "tokens"),
    [
        ("gpt-2", "1234 Ġ Ġ 5 Ċ no"),
        ("smollm", "1 2 3 4 ĠĠ 5 Ċ no"),
        ("qwen2", "1 2 3 4 Ġ Ġ 5 Ċ no"),
        ("llama-bpe", "<s> 123 4 Ġ Ġ 5 Ċ no"),
    ],
)
def test_words_are_cut_in_the_way_that_the_file_names(tmp_path, splitting, tokens):
    tokenizer = tokenizer_of(tmp_path, byte_pairs(splitting))
    expected = tokens.replace("no", "no" if splitting == "llama-bpe" else "n o").split()
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("1234  5\nno")) == expected
    assert tokenizer.decode(tokenizer.encode(TEXT, add_special_tokens=False)) == TEXT


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes_also_once_saved(tmp_path):
    tokenizer_of(tmp_path, sentencepiece_fields()).save_pretrained(tmp_path / "saved")
    for tokenizer in (GgufCheckpoint(tmp_path).tokenizer(), AutoTokenizer.from_pretrained(tmp_path / "saved")):
        tokens = tokenizer.convert_ids_to_tokens(tokenizer.encode("abc é<think>ab</s>"))
        assert tokens == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "<think>", "▁ab", "</s>"]
        assert tokenizer.decode(tokenizer.encode("abc é</s>"), skip_special_tokens=True) == "abc é"


@pytest.mark.parametrize(("model", "expected"), [("llama", "a|\n\n|  |ab"), ("gemma4", "a|\n\n|▁|▁ab")])
def test_gemmas_tokens_also_once_saved(tmp_path, model, expected):
    tokenizer_of(tmp_path, gemma_fields(model)).save_pretrained(tmp_path / "saved")
    text = "abc é<turn|>a\n\n  ab"
    for tokenizer in (GgufCheckpoint(tmp_path).tokenizer(), AutoTokenizer.from_pretrained(tmp_path / "saved")):
        tokens = tokenizer.convert_ids_to_tokens(tokenizer.encode(text))
        assert tokens == ["<bos>", "a", "bc", "▁", "<0xC3>", "<0xA9>", "<turn|>", *expected.split("|")]
        assert tokenizer.decode(tokenizer.encode(text)) == f"<bos>{text}"
    assert GgufCheckpoint(tmp_path).generation_config().eos_token_id == [1, 4]


@needs("llama-tokenize")
@pytest.mark.parametrize(
    "metadata",
    [
        *(pytest.param(byte_pairs(name), id=name) for name in ("gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2")),
        pytest.param(byte_pairs("tekken"), id="tekken"),
        pytest.param(sentencepiece_fields(), id="sentencepiece"),
        pytest.param(sentencepiece_fields() | {"tokenizer.ggml.add_space_prefix": False}, id="no leading space"),
        pytest.param(gemma_fields("llama"), id="gemma3"),
        pytest.param(gemma_fields("gemma4"), id="gemma4"),
    ],
)
def test_tokens_are_llama_cpps(tmp_path, metadata):
    tokenizer, text = tokenizer_of(tmp_path, metadata), f"abc  ab<think>{TEXT}"
    assert tokenizer.encode(text) == json.loads(run("llama-tokenize", "-m", tmp_path / "m.gguf", "--ids", "-p", text))


def test_templates_and_end_tokens_come_from_the_file(tmp_path):
    metadata = {
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.eot_token_id": 1,
        "tokenizer.ggml.add_eos_token": True,
    }
    tokenizer = tokenizer_of(tmp_path, metadata)
    assert tokenizer.chat_template == {"default": CHATML, "tool_use": "tools"}
    assert tokenizer.encode("") == [0]
    assert GgufCheckpoint(tmp_path).generation_config().eos_token_id == [0, 1, 2]  # the last by its name


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tokenizer.ggml.model": "t5"}, "tokenizer 't5' is not supported"),
        ({"tokenizer.ggml.pre": "deepseek-llm"}, "pre-tokenizer 'deepseek-llm' is not supported"),
        ({"tokenizer.ggml.merges": ["a b"]}, "merges joins 'a' and 'b'"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "token_type has 2 entries for 300 tokens"),
    ],
)
def test_other_tokenizers_are_refused_by_name(tmp_path, metadata, message):
    with pytest.raises(QtrainError, match=message):
        tokenizer_of(tmp_path, metadata)
