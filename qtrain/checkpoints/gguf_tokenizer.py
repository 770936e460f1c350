"""The tokenizer that a GGUF file describes, built to give llama.cpp's tokens.

transformers has a conversion too, but it splits text in GPT-2's way for any vocabulary that it does not know, SmolLM2's
among them, and its releases know different ones.
"""

import re
from typing import NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import GenerationConfig, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from qtrain.checkpoints.gguf_file import GgufFile, Value
from qtrain.checkpoints.messages import brief_errors, library_errors_as
from qtrain.errors import QtrainError


class _Splitting(NamedTuple):
    """A file only names the way in which its text is cut into words."""

    patterns: tuple[str, ...]
    keeps_known_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges make of it
    adds_start: bool = False  # unless the file says otherwise

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CLITICS, _SIGNS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"{_CLITICS}|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA_3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN_3_5 = rf"{_CLITICS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        ("gpt-2", "olmo"): _Splitting((_GPT_2,)),
        ("smollm", "starcoder", "refact"): _Splitting((r"\p{N}", _GPT_2)),
        ("llama-bpe", "llama3", "llama-v3", "falcon3"): _Splitting((_LLAMA_3,), True, True),
        ("smaug-bpe", "dbrx"): _Splitting((_LLAMA_3,)),
        ("qwen2", "deepseek-r1-qwen"): _Splitting((rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",)),
        ("qwen35",): _Splitting((_QWEN_3_5,)),
        ("gpt-4o",): _Splitting((rf"(?:{_CASED_WORDS}){_CLITICS}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",)),
        ("tekken",): _Splitting((rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",), True, True),
    }.items()
    for name in names
}

ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file gives none
# llama.cpp stops at these too, since few files record their end of turn.
_ENDINGS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
_ENDINGS |= {"<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"}  # Gemma's
# In a file that is named for Phi-3, llama.cpp drops the spaces after every special token but these.
PHI_3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


@brief_errors()
@library_errors_as("its tokenizer cannot be built")
def read_gguf_tokenizer(file: GgufFile) -> PreTrainedTokenizerFast:
    if (kind := file.get("tokenizer.ggml.model", str)) not in _BACKENDS:
        raise QtrainError(f"the tokenizer {kind!r} is not supported; qtrain reads {', '.join(map(repr, _BACKENDS))}")
    tokens = file.get_list("tokenizer.ggml.tokens", str)
    roles = {name: tokens[index] for name, role in ROLES.items() if (index := _token_id(file, role)) is not None}
    backend = _BACKENDS[kind](file, tokens)
    types = _per_token(file, "token_type", int(TokenType.NORMAL))
    is_phi3 = re.search("phi-?3", file.get("general.name", str, ""), re.IGNORECASE) is not None
    backend.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=token_type != TokenType.USER_DEFINED,
                rstrip=is_phi3 and token not in PHI_3_UNSTRIPPED,
            )
            for token, token_type in zip(tokens, types, strict=True)
            if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )

    before = [roles["bos_token"]] if _adds_start(file, kind) and "bos_token" in roles else []
    after = [roles["eos_token"]] if file.get("tokenizer.ggml.add_eos_token", bool, False) else []
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=[(token, backend.token_to_id(token)) for token in before + after]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_chat_templates(file), clean_up_tokenization_spaces=False, **roles
    )


def read_gguf_generation_config(file: GgufFile) -> GenerationConfig:
    tokens = file.get_list("tokenizer.ggml.tokens", str, [])
    named = (index for index, token in enumerate(tokens) if token in _ENDINGS)
    ends = dict.fromkeys([*(_token_id(file, role) for role in ("eos", "eot", "eom")), *named])
    return GenerationConfig(
        bos_token_id=_token_id(file, "bos"),
        eos_token_id=[index for index in ends if index is not None] or None,
        pad_token_id=_token_id(file, "padding"),
    )


def _token_id(file: GgufFile, role: str) -> int | None:
    if (key := f"tokenizer.ggml.{role}_token_id") not in file:
        return _SENTENCEPIECE_IDS.get(role) if file.get("tokenizer.ggml.model", str, "") == "llama" else None
    index, count = file.get(key, int), len(file.get_list("tokenizer.ggml.tokens", str))
    if not 0 <= index < count:
        raise QtrainError(f"{key} is {index}, but there are only {count} tokens")
    return index


def _adds_start(file: GgufFile, kind: str) -> bool:
    if kind == "gemma4":  # llama.cpp overrules its first files, which say no
        return True
    return file.get("tokenizer.ggml.add_bos_token", bool, kind == "llama" or _splitting(file).adds_start)


def _per_token(file: GgufFile, name: str, default: Value) -> list[Value]:
    count = len(file.get_list("tokenizer.ggml.tokens", str))
    if len(values := file.get_list(f"tokenizer.ggml.{name}", type(default), [default] * count)) != count:
        raise QtrainError(f"tokenizer.ggml.{name} has {len(values)} entries for {count} tokens")
    return values


def _sentencepiece(file: GgufFile, tokens: list[str]) -> Tokenizer:
    """As in llama.cpp, a space goes before the text and after each special token."""
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = generate_merges(vocabulary, dict(zip(tokens, _per_token(file, "scores", 0.0), strict=True)))
    return _character_pairs(file, tokens, merges, int(file.get("tokenizer.ggml.add_space_prefix", bool, True)))


def _gemma4(file: GgufFile, tokens: list[str]) -> Tokenizer:
    """SentencePiece's spelling with a list of merges, none of which joins a line to its ending."""
    backend = _character_pairs(file, tokens, _listed_merges(file, tokens), spaces=0)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return backend


def _character_pairs(file: GgufFile, tokens: list[str], merges: list[tuple[str, str]], spaces: int) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    unknown = None if (index := _token_id(file, "unknown")) is None else tokens[index]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * spaces + [normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=spaces)]
    )
    return backend


def _byte_pairs(file: GgufFile, tokens: list[str]) -> Tokenizer:
    splitting, vocabulary = _splitting(file), {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, _listed_merges(file, tokens), ignore_merges=splitting.keeps_known_words))
    backend.pre_tokenizer = splitting.pre_tokenizer()
    backend.decoder = decoders.ByteLevel()
    return backend


_BACKENDS = {"llama": _sentencepiece, "gpt2": _byte_pairs, "gemma4": _gemma4}  # by tokenizer.ggml.model


def _listed_merges(file: GgufFile, tokens: list[str]) -> list[tuple[str, str]]:
    merges, known = [merge.partition(" ")[::2] for merge in file.get_list("tokenizer.ggml.merges", str)], set(tokens)
    for left, right in merges:
        if not known.issuperset((left, right, left + right)):
            raise QtrainError(f"tokenizer.ggml.merges joins {left!r} and {right!r}, which the vocabulary cannot spell")
    return merges


def _splitting(file: GgufFile) -> _Splitting:
    if (name := file.get("tokenizer.ggml.pre", str, "default")) not in SPLITTINGS:
        raise QtrainError(f"the pre-tokenizer {name!r} is not supported; qtrain knows {', '.join(SPLITTINGS)}")
    return SPLITTINGS[name]


def _chat_templates(file: GgufFile) -> str | dict[str, str] | None:
    default = file.get("tokenizer.chat_template", str, "")
    names = file.get_list("tokenizer.chat_templates", str, [])
    named = {name: file.get(f"tokenizer.chat_template.{name}", str) for name in names}
    return (named | {"default": default} if named else default) if default else named or None
