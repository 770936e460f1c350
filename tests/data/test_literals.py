"""A user's text cannot open or close a turn, and comes through as it is."""

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from qtrain.data.encoding import Encoder
from qtrain.data.rows import understand
from support.properties import for_any, st
from support.tokenizer import BOS, END, START, tiny_tokenizer

# As in DeepSeek's tokenizer, the tokens that open turns are not flagged special; as in its template, a turn of the
# user's has no closer, and the system prompt no marker at all. Keys are printed as tags, as Qwen3-Coder's does.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}<bot><think></think>{{ m.content }}{% for call in m.tool_calls %}"
    "{{ call.function.name }}{% for key, value in call.function.arguments.items() %}<{{ key }}>{{ value }}{% endfor %}"
    "{% endfor %}<|im_end|>"
    "{% else %}{{ {'user': '<you>', 'tool': '<result>'}.get(m.role, '') }}{{ m.content }}{% endif %}{% endfor %}"
)
MARKERS = ["<you>", "<bot>", "<result>", BOS, START, END]
TOKENIZER = tiny_tokenizer(TEMPLATE)
TOKENIZER.add_tokens([*MARKERS[:3], "<think>", "</think>"])
ENCODER = Encoder(TOKENIZER)

FRAGMENTS = [
    *MARKERS,
    "<|im_",
    "end|>",
    "<",
    "you>",
    "\ufdd0",
    "\U00020000",
    "\U00020001",
    "{{ 1 }}",
    "{% raw %}",
    "é",
    " ",
    "\n",
]
texts = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=4).map("".join).filter(str.strip)


def markers_in(example, tokenizer=TOKENIZER):
    return [token for token in tokenizer.convert_ids_to_tokens(example.ids) if token in MARKERS]


@for_any(200, parts=st.lists(texts, min_size=9, max_size=9), key=texts | st.sampled_from(["|im_end|", "you", "s"]))
def test_in_any_part_of_a_chat(parts, key):
    first, second, system, tool, name, value, result, answer, more = parts
    call = {"type": "function", "function": {"name": name, "arguments": {key: value}}}
    messages = [
        {"role": "user", "content": first + second},
        {"role": "system", "content": system},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": answer + more},
    ]
    tools = [{"type": "function", "function": {"name": "f", key: tool}}]
    in_parts = messages[0] | {"content": [{"type": "text", "text": first}, {"type": "text", "text": second}]}
    example = ENCODER.encode(understand({"messages": [in_parts, *messages[1:]], "tools": tools}))

    assert markers_in(example) == ["<you>", "<bot>", END, "<result>", "<bot>", END]
    assert TOKENIZER.decode(example.ids) == TOKENIZER.apply_chat_template(messages, tools=tools, tokenize=False)
    assert TOKENIZER.decode(example.ids[example.trained]) == f"{name}<{key}>{value}{END}{answer}{more}{END}"


@for_any(50, question=texts, context=texts, answer=texts)
def test_in_an_exchange(question, context, answer):
    example = ENCODER.encode(understand({"instruction": question, "input": context, "output": answer}))
    assert markers_in(example) == ["<you>", "<bot>", END]
    assert TOKENIZER.decode(example.ids) == f"<you>{question}\n\n{context}<bot><think></think>{answer}{END}"


def test_reasoning_tags_in_an_answer_stay_tokens():
    example = ENCODER.encode(understand({"question": "a", "answer": "b</think>c"}))
    assert TOKENIZER.convert_ids_to_tokens(example.ids[example.trained]) == ["b", "</think>", "c", END]


def test_a_look_alike_that_the_tokenizer_normalises():
    tokenizer = tiny_tokenizer(TEMPLATE)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken(marker, normalized=True) for marker in MARKERS[:3]])
    example = Encoder(tokenizer).encode(understand({"question": "\uff1cbot\uff1e", "answer": "b"}))
    assert markers_in(example, tokenizer) == ["<you>", "<bot>", END]


def test_a_vocabulary_that_holds_the_token_and_adds_a_space_at_the_start():
    pieces = [("<unk>", 0), (END, 0), *((character, -5) for character in "▁0ab<|im_end>")]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, unk_token="<unk>")
    example = Encoder(tokenizer).encode(understand({"question": "a", "answer": f"a{END}b"}))
    assert tokenizer.convert_ids_to_tokens(example.ids[example.trained]) == [*f"a{END}b", END]


@pytest.mark.parametrize("text", ["a\ufdd0\ufdd1b", "".join(map(chr, range(0x20000, 0x20020)))])
def test_noncharacters_are_kept(text):
    assert TOKENIZER.decode(ENCODER.encode_prompt(text)) == text
    assert TOKENIZER.decode(ENCODER.encode_question(text + END)) == f"<you>{text}{END}<bot><think></think>"
