import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from qtrain.checkpoints.gguf_tokenizer import SPLITTINGS
from qtrain.errors import QtrainError
from qtrain.export.gguf_model import write_gguf_model
from qtrain.export.gguf_vocabulary import vocabulary_fields
from support.gguf_files import gguf, needs, run
from support.models import VOCABULARY, tiny_model
from support.tokenizer import BOS, CHATML, tiny_tokenizer

TURNS = "{% for m in messages %}<|end|>\n{{ m.content }}{% endfor %}"


def pieces(template=None, scheme="always", strips=False):
    """SentencePiece's kind. Its merges are not in the order of its ids, and "ords" tells which comes first."""
    merges = [("r", "d"), ("o", "r"), ("rd", "s"), ("▁", "w"), ("▁", "▁"), ("▁", "a")]
    special = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ardosw", *sorted(map("".join, merges))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.add_special_tokens([*special[:-1], AddedToken(special[-1], rstrip=strips, normalized=False)])
    backend.add_tokens([AddedToken("▁▁", normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def fields(tokenizer, as_chat=True):
    written = vocabulary_fields(tokenizer, VOCABULARY, "llama", as_chat and bool(tokenizer.chat_template))
    return {key.removeprefix("tokenizer.ggml."): value for key, value in written.items()}


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "qwen35", "gpt-4o", "tekken"])
def test_each_way_of_cutting_words_gets_its_own_name(name):
    backend = (tokenizer := tiny_tokenizer()).backend_tokenizer
    backend.pre_tokenizer = SPLITTINGS[name].pre_tokenizer()
    backend.model.ignore_merges = SPLITTINGS[name].keeps_known_words
    assert fields(tokenizer)["pre"] == name


def test_tokens_that_llama_cpp_would_not_give_are_refused():
    backend = (tokenizer := tiny_tokenizer()).backend_tokenizer
    backend.normalizer = normalizers.Lowercase()
    with pytest.raises(QtrainError, match="other tokens"):
        fields(tokenizer)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    with pytest.raises(QtrainError, match="no GGUF name"):
        fields(tokenizer)


@pytest.mark.parametrize(
    ("template", "as_chat", "is_added"), [(BOS + CHATML, True, True), (CHATML, True, False), (CHATML, False, True)]
)
def test_the_start_token_is_added_where_training_saw_it(template, as_chat, is_added):
    assert fields(tiny_tokenizer(template, adds=f"{BOS} $A"), as_chat)["add_bos_token"] == is_added
    assert not fields(tiny_tokenizer(template), as_chat)["add_bos_token"]


def test_special_tokens_are_hidden_unless_they_frame_reasoning():
    (tokenizer := tiny_tokenizer()).add_tokens(["<hush>", "<think>"], special_tokens=True)
    types = dict(zip(*map(fields(tokenizer).get, ("tokens", "token_type")), strict=True))
    kinds = [gguf.TokenType(types[token]).name for token in ("<hush>", "<think>", "a", "[PAD299]")]
    assert kinds == ["CONTROL", "USER_DEFINED", "NORMAL", "UNUSED"]


def test_spaces_that_no_file_can_place_get_a_warning(caplog):
    assert fields(pieces("Chat" + TURNS, scheme="first"))["add_space_prefix"]
    assert "after a special token" in caplog.text


@needs("llama-tokenize")
@pytest.mark.parametrize("options", [{}, {"scheme": "first"}, {"strips": True}, {"scheme": "never"}], ids=str)
def test_llama_cpp_cuts_a_chat_as_the_tokenizer_does(options, tmp_path):
    tokenizer, text = pieces(TURNS, **options), "<|end|>\nwords   or a ördsor<|end|>\nwords"
    write_gguf_model(tiny_model(), str(tmp_path), path := tmp_path / "m.gguf", "F32", None, tokenizer)
    assert run("llama-tokenize", "-m", path, "-p", text, "--ids", "--log-disable").strip() == str(
        tokenizer.encode(text)
    )
