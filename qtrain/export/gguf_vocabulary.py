"""A GGUF file's tokenizer fields from a transformers tokenizer: the inverse of `checkpoints.gguf_tokenizer`.

A file only names its way of cutting text, so the ways that llama.cpp has are tried against the tokenizer's own.
"""

import json
import logging
import re
from datetime import date
from typing import Any

from gguf import TokenType

from qtrain.checkpoints.gguf_file import GgufFile
from qtrain.checkpoints.gguf_tokenizer import PHI_3_UNSTRIPPED, ROLES, SPLITTINGS, read_gguf_tokenizer
from qtrain.data.chat import ChatTemplate
from qtrain.errors import QtrainError
from qtrain.export.gguf_writing import field

logger = logging.getLogger(__name__)

_PROBE = "It's 12345 km, I'VE said: camelCase(x)\n\n    return a/b;\n/ 3.14  \tdéjà हिन्दी 日本語 🙂 the end"
_CHAT = [{"role": role, "content": "Some words."} for role in ("user", "assistant", "user")]
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_SHOWN = re.compile('think|channel|tool_|"')  # llama.cpp hides special tokens, but its parsers must see these


def vocabulary_fields(tokenizer: Any, size: int, family: str, as_chat: bool) -> dict[str, Any]:
    """For a model of `size` embeddings. With `as_chat`, it is asked through the chat template."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if model["type"] != "BPE":
        raise QtrainError(f"this tokenizer is of the kind {model['type']}, but qtrain writes only BPE to GGUF")
    tokens, types = _tokens(tokenizer, size, model.get("byte_fallback", False))
    prompt = ChatTemplate.of(tokenizer, date.today()).try_render(_CHAT, ask=True) if as_chat else ""
    ids = {f"{role}_token_id": getattr(tokenizer, f"{name}_id") for name, role in ROLES.items()}
    own = {key: index for key, index in ids.items() if index is not None and index < size}
    own |= {"tokens": tokens, "token_type": types, "add_bos_token": _adds_start(tokenizer, prompt)}
    own |= _pieces(tokenizer, model, tokens, family) if model.get("byte_fallback") else _byte_pairs(tokenizer, model)

    fields = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    if not _agrees(fields, tokenizer, _PROBE):
        raise QtrainError("llama.cpp would cut text into other tokens than this model's tokenizer does")
    for variant in ({}, *_variants(own)):
        if _agrees(fields | variant, tokenizer, prompt):
            return fields | variant
    logger.warning("llama.cpp spaces the text after a special token otherwise than this tokenizer, as training saw it.")
    return fields


def _tokens(tokenizer: Any, size: int, has_bytes: bool) -> tuple[list[str], list[int]]:
    spelt, added = {index: token for token, index in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder

    def type_of(index: int) -> TokenType:
        if index not in spelt:
            return TokenType.UNUSED
        if has_bytes and _BYTE.fullmatch(spelt[index]):
            return TokenType.BYTE
        if index not in added or (has_bytes and set(spelt[index]) == {"▁"}):  # or it would be printed as it is spelt
            return TokenType.NORMAL
        return TokenType.CONTROL if added[index].special and not _SHOWN.search(spelt[index]) else TokenType.USER_DEFINED

    return [spelt.get(index, f"[PAD{index}]") for index in range(size)], [int(type_of(index)) for index in range(size)]


def _adds_start(tokenizer: Any, prompt: str) -> bool:
    """Training adds none to what a chat template prints."""
    is_added = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return is_added and (not prompt or prompt.startswith(tokenizer.bos_token))


def _byte_pairs(tokenizer: Any, model: dict[str, Any]) -> dict[str, Any]:
    cutter = tokenizer.backend_tokenizer.pre_tokenizer
    words = cutter.pre_tokenize_str(_PROBE) if cutter else []
    names = [name for name, own in SPLITTINGS.items() if own.pre_tokenizer().pre_tokenize_str(_PROBE) == words]
    if not names:
        raise QtrainError("this tokenizer cuts text into words in a way that qtrain has no GGUF name for")
    name = max(names, key=lambda name: SPLITTINGS[name].keeps_known_words == model.get("ignore_merges", False))
    return {"model": "gpt2", "pre": name, "merges": list(map(" ".join, model["merges"]))}


def _pieces(tokenizer: Any, model: dict[str, Any], tokens: list[str], family: str) -> dict[str, Any]:
    """SentencePiece joins the pair whose token scores highest, so an early merge becomes a high score."""
    fields = {"add_space_prefix": tokenizer.tokenize("a")[0].startswith("▁")}
    if family == "gemma4":
        return fields | {"model": "gemma4", "merges": list(map(" ".join, model["merges"]))}
    made = dict.fromkeys(map("".join, model["merges"]))
    ranks = {token: rank for rank, token in enumerate(made)}
    return fields | {"model": "llama", "scores": [-float(ranks.get(token, len(ranks))) for token in tokens]}


def _variants(own: dict[str, Any]) -> list[dict[str, Any]]:
    """All that a file can say of the spaces after special tokens."""
    spaces = [{"tokenizer.ggml.add_space_prefix": False}] if own.get("add_space_prefix") else []
    if not {*PHI_3_UNSTRIPPED, "</s>"} <= set(own["tokens"]):
        return spaces
    return spaces + [other | {"general.name": "Phi-3"} for other in ({}, *spaces)]


def _agrees(fields: dict[str, Any], tokenizer: Any, text: str) -> bool:
    written = read_gguf_tokenizer(GgufFile({key: field(value) for key, value in fields.items()}, {}))
    return bool(written.encode(text, add_special_tokens=False) == tokenizer.encode(text, add_special_tokens=False))
