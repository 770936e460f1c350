"""Tokens are those that the `tokenizers` library makes from the checkpoint's file."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from qtrain import QtrainError
from qtrain.checkpoints.folder_tokenizer import save_tokenizer
from qtrain.checkpoints.gguf import GgufCheckpoint
from qtrain.settings import ModelSettings
from qtrain.training.tokenizer import load_tokenizer, read_tokenizer
from support.gguf_files import byte_pair_fields, write_gguf
from support.tokenizer import CHATML

TEXT = " Do:\n\n12  e\u0301 <s>12 ab<|endoftext|>"
SPECIAL = ["<s>", "</s>", "<unk>", "<|endoftext|>", "<image>"]
MERGES = [("1", "2"), ("Ċ", "Ċ"), ("Ġ", "Ġ"), ("▁", "a")]
NAME = "owner/model"


def backend(style, adds="$A"):
    """Each splits text in another way than transformers' classes do."""
    tokens = [*SPECIAL, "▁", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    built = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES, unk_token="<unk>"))
    if style == "digits":
        built.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    else:
        built.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    built.add_special_tokens(SPECIAL)
    built.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    return built


def write(folder, style="digits", adds="$A", model_type="llama", **settings):
    """Returns the file's own tokens for TEXT."""
    folder.mkdir(exist_ok=True)
    (built := backend(style, adds)).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return built.encode(TEXT).ids


def saved_beside(model_type, tokenizer, folder):
    folder.mkdir()
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    save_tokenizer(tokenizer, folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("style", "model_type", "settings"),
    [
        ("digits", "llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("digits", "gpt2", {}),
        ("digits", "qwen2", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("digits", "llama", {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}),
        ("pieces", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
    ],
)
def test_tokens_are_the_files_whatever_class_is_named(tmp_path, caplog, style, model_type, settings):
    settings = settings | {"chat_template": CHATML, "additional_special_tokens": ["<image>"]}
    expected = write(tmp_path, style, model_type=model_type, **settings)
    tokenizer = load_tokenizer(ModelSettings(model=str(tmp_path)))
    assert tokenizer.encode(TEXT) == expected and not caplog.records
    for name, beside in (("alone", None), ("beside", model_type)):
        for again in (saved_beside(beside, tokenizer, tmp_path / name), read_tokenizer(str(tmp_path / name))):
            assert again.encode(TEXT) == expected and len(again) == len(tokenizer)
            assert again.extra_special_tokens == ["<image>"]
            assert (again.special_tokens_map, again.chat_template) == (tokenizer.special_tokens_map, CHATML)


def test_what_is_saved_has_the_form_that_transformers_4_reads(tmp_path):
    write(tmp_path, tokenizer_class="GPT2Tokenizer", additional_special_tokens=["<s>"], image_token="<image>")
    again = saved_beside("llama", read_tokenizer(str(tmp_path)), tmp_path / "saved")
    assert again.image_token == "<image>"
    text = (tmp_path / "saved" / "tokenizer_config.json").read_text()
    expected = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "additional_special_tokens": ["<s>"],
        "extra_special_tokens": {"image_token": "<image>"},
        "model_input_names": ["input_ids", "attention_mask"],
    }
    assert {key: json.loads(text)[key] for key in expected} == expected
    assert str(tmp_path) not in text and "trust_remote_code" not in text


def test_the_class_lends_the_tokens_that_the_files_do_not_name(tmp_path):
    write(tmp_path, model_type="gpt2", bos_token=None, unk_token="<unk>")
    assert read_tokenizer(str(tmp_path)).special_tokens_map == {"eos_token": "<|endoftext|>", "unk_token": "<unk>"}


@pytest.mark.parametrize(
    ("named", "adds", "settings", "expected"),
    [
        ("LlamaTokenizerFast", "$A", {"add_bos_token": True}, "<s> a"),
        ("LlamaTokenizer", "<s> $A", {"add_bos_token": False}, "a"),
        ("LlamaTokenizer", "<s> $A", {"add_eos_token": True}, "<s> a </s>"),
        ("LlamaTokenizer", "<s> $A", {}, "<s> a"),
        ("PreTrainedTokenizerFast", "<s> $A", {"add_bos_token": False}, "<s> a"),  # it has never read the setting
    ],
)
def test_start_and_end_tokens_are_those_that_the_publisher_got(tmp_path, named, adds, settings, expected):
    write(tmp_path, adds=adds, tokenizer_class=named, bos_token="<s>", eos_token="</s>", **settings)
    tokenizer = read_tokenizer(str(tmp_path))
    for each in (tokenizer, saved_beside("llama", tokenizer, tmp_path / "saved")):
        assert each.convert_ids_to_tokens(each.encode("a")) == expected.split()


@pytest.mark.parametrize(("style", "named"), [("digits", "GPT2Tokenizer"), ("pieces", "LlamaTokenizer")])
def test_a_run_that_was_trained_through_the_class_keeps_those_tokens(tmp_path, style, named):
    files_own = write(tmp_path, style, tokenizer_class=named, add_bos_token=True)
    (trained_with := AutoTokenizer.from_pretrained(tmp_path)).save_pretrained(tmp_path / "run")
    assert read_tokenizer(str(tmp_path / "run")).encode(TEXT) == trained_with.encode(TEXT) != files_own


def test_a_vocabulary_without_the_file_is_read_by_its_class(hub, tmp_path):
    backend("digits").model.save(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    hub.push(NAME, tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(TEXT)
    assert saved_beside(None, read_tokenizer(NAME), tmp_path / "saved").encode(TEXT) == expected


def test_a_gguf_files_tokens_survive_beside_a_config_that_overrules_the_class(tmp_path):
    fields = byte_pair_fields(MERGES[:3], []) | {"tokenizer.ggml.pre": "qwen2"}
    write_gguf(tmp_path / "m.gguf", metadata=fields, num_hidden_layers=1)
    tokenizer = GgufCheckpoint(tmp_path).tokenizer()
    assert saved_beside("qwen2", tokenizer, tmp_path / "saved").encode(TEXT) == tokenizer.encode(TEXT)


def test_from_the_hub_only_its_own_files_are_fetched_and_none_is_lost(hub, tmp_path):
    expected = write(tmp_path, tokenizer_class="GPT2Tokenizer")
    (tmp_path / "additional_chat_templates").mkdir()
    templates = {"additional_chat_templates/tools.jinja": "tools", "chat_template.jinja": CHATML}
    for name, text in (templates | {"vocab.json": "{}", "model.safetensors": ""}).items():
        (tmp_path / name).write_text(text)
    hub.push(NAME, tmp_path, "v1")
    for name in templates:
        hub.reset()
        hub.fail(429, name)
        with pytest.raises(QtrainError, match=f"{name} is not in the cache"):
            read_tokenizer(f"{NAME}@v1")
    hub.reset()
    tokenizer = load_tokenizer(ModelSettings(model=f"{NAME}@v1"))
    assert tokenizer.encode(TEXT) == expected and tokenizer.chat_template == {"default": CHATML, "tools": "tools"}
    assert not {"vocab.json", "model.safetensors"} & {path.name for path in hub.cache.rglob("*")}


@pytest.mark.parametrize("filler", [read_tokenizer, AutoTokenizer.from_pretrained])
def test_a_cached_tokenizer_opens_at_once_while_the_hub_is_down(hub, tmp_path, filler):
    expected = write(tmp_path, tokenizer_class="GPT2Tokenizer")
    hub.push(NAME, tmp_path)
    filler(NAME)
    hub.reset()
    hub.fail(503)
    assert read_tokenizer(NAME).encode(TEXT) == expected
    assert len(hub.requests) == 1 and not hub.waited
