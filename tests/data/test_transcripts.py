"""Every piece of a row is in the text that is trained on, or the run stops and names it."""

import json
import re

import pytest

from qtrain import QtrainError
from qtrain.data import limits
from qtrain.data.encoding import Encoder
from qtrain.data.rows import understand
from support.chats import assistant, bracketed, call, developer, examples_of, result, system, user
from support.tokenizer import BOS, END, START, tiny_tokenizer


def template(content="{{ m.content }}", opening="", before="", closer=END, turns="messages"):
    """Prints `role: content;` for each turn, where ; stands for the end token."""
    calls = "{% for c in m.tool_calls %}{{ c.id }}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    return (
        f"{before}{{% for m in {turns} %}}{{{{ m.role }}}}: {content}{calls}{closer}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}assistant: {opening}{{% endif %}}"
    )


def texts(row, source):
    tokenizer = tiny_tokenizer(source)
    return [bracketed(example, tokenizer).replace(END, ";") for example in examples_of(row, Encoder(tokenizer))]


PLAIN = template()
SYSTEM_GOES_LAST = template(
    "{{ messages[0].content + '|' if loop.last and m.role == 'user' }}{{ m.content }}", turns="messages[1:]"
)
THREE_ROLES = template(turns="messages if m.role in ('system', 'user', 'assistant')")
FIRST_SYSTEM_ONLY = template(turns="messages if m.role != 'system' or m is sameas messages[0]")
CUTS_REASONING = template("{{ m.content.split('</think>')[-1] }}", opening="<think>\n")
KEEPS_LAST_REASONING = template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
REASONING_BY_KEY = template(
    "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' }}{{ m.content }}", opening="<think>"
)
REASONING_IF_SWITCHED = template(
    "{{ '[' ~ m.thinking ~ ']' if m.thinking and enable_thinking }}{{ m.content }}",
    before="{{ 'Think. ' if enable_thinking }}",
)
IN_PARTS = template(
    "{% for part in m.content %}{{ '[' ~ part.thinking ~ ']' if part.thinking }}{{ part.text }}{% endfor %}"
)
TOOLS_IN_SYSTEM_TURN = template("{{ m.content }}{{ m.tools }}")
ALTERNATING = template(
    before="{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('out of turn') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
)
NINE_CHARACTER_IDS = template(
    "{% for id in m.tool_calls | map(attribute='id') | list + [m.tool_call_id] * (m.role == 'tool') %}"
    "{{ raise_exception('bad id') if id | length != 9 }}{% endfor %}{{ m.tool_call_id }}{{ m.content }}"
)
ASK, OPEN, SHUT = user("Air it"), call("open", what="door"), call("shut", what="vent")
OPENED, CLOSED = 'open{"what": "door"}', 'shut{"what": "vent"}'


def test_each_answer_follows_a_system_prompt_that_moves_to_the_newest_question():
    assert texts([system("Rhyme"), user("a"), assistant("b"), user("c"), assistant("d")], SYSTEM_GOES_LAST) == [
        "user: Rhyme|a;assistant: «b;»",
        "user: a;assistant: b;user: Rhyme|c;assistant: «d;»",
    ]


@pytest.mark.parametrize(("source", "role"), [(THREE_ROLES, "system"), (PLAIN, "developer")])
def test_a_developers_turn_is_a_system_turn_where_the_template_knows_no_other(source, role):
    assert texts([developer("Rhyme"), user("a"), assistant("b")], source) == [f"{role}: Rhyme;user: a;assistant: «b;»"]


@pytest.mark.parametrize(
    ("column", "source", "start"),
    [
        ("Shout", PLAIN, "system: Shout;system: Rhyme;"),
        ("Shout", FIRST_SYSTEM_ONLY, "system: Shout\n\nRhyme;"),
        ("Rhyme", PLAIN, "system: Rhyme;"),
    ],
)
def test_a_system_column_beside_a_system_turn(column, source, start):
    row = {"system": column, "messages": [system("Rhyme"), user("a"), assistant("b")]}
    assert texts(row, source) == [f"{start}user: a;assistant: «b;»"]


REASONED = [
    assistant("<think>hm</think>b"),
    assistant("hm</think>b"),
    assistant("b", reasoning_content="hm"),
    assistant("b", reasoning="hm"),
    assistant([{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, "b"]),
    assistant([{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "b"}]),
]


@pytest.mark.parametrize("answer", REASONED)
@pytest.mark.parametrize("source", [CUTS_REASONING, REASONING_BY_KEY])
def test_reasoning_is_trained_in_one_block_however_it_is_given(answer, source):
    (text,) = texts([user("a"), answer], source)
    assert text.replace("\n", "") == "user: a;assistant: <think>«hm</think>b;»"


@pytest.mark.parametrize("answer", REASONED[2:])
@pytest.mark.parametrize(("source", "start"), [(IN_PARTS, ""), (REASONING_IF_SWITCHED, "Think. ")])
def test_reasoning_goes_where_the_template_looks_for_it(answer, source, start):
    assert texts([user("a"), answer], source) == [f"{start}user: a;assistant: «[hm]b;»"]


def test_reasoning_that_later_turns_do_not_see_is_trained_in_an_example_of_its_own():
    answers = ["<think>one</think>b", "plain", "<think>two</think>f"]
    row = [message for answer in answers for message in (user("q"), assistant(answer))]
    assert texts(row, KEEPS_LAST_REASONING) == [
        "user: q;assistant: «<think>one</think>b;»",
        "user: q;assistant: b;user: q;assistant: «plain;»user: q;assistant: «<think>two</think>f;»",
    ]


def test_hidden_reasoning_of_an_untrained_turn_is_counted(caplog):
    row = [user("a"), assistant("<think>hm</think>b", weight=0), user("c"), assistant("d")]
    assert texts(row, KEEPS_LAST_REASONING) == ["user: a;assistant: b;user: c;assistant: «d;»"]
    assert "reasoning in an untrained turn" in caplog.text and "line 1" in caplog.text


def test_an_answer_without_reasoning_closes_the_block_that_the_prompt_opens():
    assert texts([user("a"), assistant("b")], CUTS_REASONING) == ["user: a;assistant: <think>\n«</think>\n\nb;»"]


def test_reasoning_takes_the_place_of_an_empty_block_that_the_template_always_prints():
    block = "{{ '<think></think>' if m.role == 'assistant' }}"
    source = "{% for m in messages %}{{ m.role }}:" + block + "{{ m.content }}<|im_end|>{% endfor %}"
    assert texts([user("a"), REASONED[0]], source) == ["user:a;assistant:«<think>hm</think>b;»"]


def test_a_question_gets_the_heading_that_training_saw_from_a_template_with_no_generation_prompt():
    tokenizer = tiny_tokenizer("{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}")
    assert tokenizer.decode(Encoder(tokenizer).encode_question("a")) == f"user:a{END}assistant:"


def test_a_last_call_ends_with_its_own_whole_token():
    tokenizer = tiny_tokenizer(template(closer=f"{{{{ '{START}' if m.tool_calls else '{END}' }}}}"))
    (example,) = examples_of([ASK, assistant(tool_calls=[OPEN])], Encoder(tokenizer))
    assert bracketed(example, tokenizer).endswith(f"«{OPENED}{START}»")


def test_a_result_is_not_trained_where_an_answer_would_hide_the_reasoning_before_it():
    source = template(
        "{{ m.thinking if m is sameas messages[-1] or messages[-1].content in ('', 'ok') }}{{ m.content }}"
    )
    row = [ASK, assistant(thinking="Hm", tool_calls=[OPEN]), result("ok"), assistant(thinking="So", tool_calls=[SHUT])]
    assert texts(row, source) == [f"user: Air it;assistant: «Hm{OPENED};»tool: ok;assistant: «So{CLOSED};»"]


def test_calls_in_turns_of_their_own_belong_to_the_turn_before():
    calls = [{"role": "tool_call", "content": json.dumps(each)} for each in (OPEN, SHUT)]
    assert texts([ASK, assistant("Sure."), *calls], PLAIN) == [f"user: Air it;assistant: «Sure.{OPENED}{CLOSED};»"]


@pytest.mark.parametrize(
    "answer",
    [
        assistant(tool_calls=[{"name": "open", "args": {"what": "door"}, "type": "tool_call"}]),
        assistant([{"type": "tool_call", "value": json.dumps(OPEN)}]),
    ],
)
def test_other_tools_spellings_of_a_call(answer):
    assert texts([ASK, answer], PLAIN) == [f"user: Air it;assistant: «{OPENED};»"]


def test_a_round_of_tools_under_a_template_that_wants_speakers_to_alternate():
    assert texts([ASK, assistant(tool_calls=[OPEN]), result("ok"), assistant("Done")], ALTERNATING) == [
        f"user: Air it;assistant: «{OPENED};»tool: ok;assistant: «Done;»"
    ]


@pytest.mark.parametrize("ids", [(None, None), ("call_0123456789ab", "call_ba9876543210")])
def test_calls_and_their_results_get_ids_that_fit(ids):
    calls = [OPEN | {"id": ids[0]}, SHUT | {"id": ids[1]}]
    results = [result("opened", tool_call_id=ids[0]), result("closed", tool_call_id=ids[1])]
    (text,) = texts([ASK, assistant(tool_calls=calls), *(results[::-1] if ids[0] else results)], NINE_CHARACTER_IDS)
    first, second = re.search(r"«(\w{9})open.*\}(\w{9})shut.*;»", text).groups()
    assert first != second and f"tool: {first}opened;" in text and f"tool: {second}closed;" in text


def test_tools_go_in_the_system_turn_where_the_template_reads_them_there():
    row = {"question": "a", "answer": "b", "tools": [{"name": "open"}], "functions": [{"name": "shut"}]}
    assert texts(row, TOOLS_IN_SYSTEM_TURN) == ['system: [{"name": "open"}, {"name": "shut"}];user: a;assistant: «b;»']


@pytest.mark.parametrize("history", [[["a", "b"]], '[["a", "b"]]', [user("a"), assistant("b")]])
def test_earlier_rounds_come_before_the_question(history):
    row = {"instruction": "c", "output": "d", "history": history, "system": "Rhyme"}
    assert texts(row, PLAIN) == ["system: Rhyme;user: a;assistant: «b;»user: c;assistant: «d;»"]


def test_a_history_in_prose_is_no_conversation():
    assert understand({"question": "a", "answer": "b", "history": "Asthma"}) == understand(
        {"question": "a", "answer": "b"}
    )


@pytest.mark.parametrize("options", [{"tone": f"dry{BOS}", "unset": None}, json.dumps({"tone": f"dry{BOS}"})])
def test_a_rows_options_reach_the_template_as_ordinary_text(options):
    tokenizer = tiny_tokenizer(template(before="{{ tone }}. "))
    (example,) = examples_of({"question": "a", "answer": "b", "chat_template_kwargs": options}, Encoder(tokenizer))
    assert tokenizer.decode(example.ids).startswith(f"dry{BOS}. user") and tokenizer.bos_token_id not in example.ids


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("loss", False, True),
        ("train", "false", "True"),
        ("loss_weight", 0.0, 1.0),
        ("masked", True, False),
        ("weight", 0, float("nan")),
    ],
)
def test_other_tools_flags_on_a_turn(key, off, on):
    row = [user("a", **{key: off}), assistant("b", **{key: off}), user("c"), assistant("d", **{key: on})]
    assert texts(row, PLAIN) == ["user: a;assistant: b;user: c;assistant: «d;»"]


def test_a_key_that_nothing_reads_is_counted(caplog):
    texts([user("a", name="Ida"), assistant("b")], template("{{ m.name }}{{ m.content }}"))
    assert not caplog.text
    texts([user("a", name="Ida"), assistant("b")], PLAIN)
    assert "such as name: 1 (first at line 1)" in caplog.text


EXCHANGE = [user("a"), assistant("b")]


@pytest.mark.parametrize(
    ("row", "source", "message"),
    [
        ([*EXCHANGE, system("Rhyme"), *EXCHANGE], FIRST_SYSTEM_ONLY, "does not print turn 3, the system prompt"),
        ([user("a</think>b"), assistant("c")], CUTS_REASONING, "does not print turn 1, the user's words"),
        (
            [user("one two three"), assistant("b")],
            PLAIN.replace("m.content", "m.content | replace('t' + 'wo', '')"),
            "turn 1",
        ),
        ([ASK, assistant(tool_calls=[OPEN]), result("ok"), assistant("b")], THREE_ROLES, "turn 3, the tool's result"),
        ([ASK, assistant(tool_calls=[OPEN]), result("ok")], THREE_ROLES, "turn 3, the tool's result"),
        (
            [ASK, assistant(tool_calls=[OPEN, SHUT])],
            PLAIN.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
            "'shut'",
        ),
        ([ASK, assistant(tool_calls=[OPEN])], PLAIN.replace("arguments | tojson", "none"), "the argument 'what'"),
        (
            [ASK, assistant("b", tool_calls=[OPEN])],
            template("{{ m.content if not m.tool_calls }}"),
            "assistant's words",
        ),
        ([user("a"), assistant("b", thinking="hm")], PLAIN, "does not print the reasoning in turn 2"),
        ([system("Rhyme"), *EXCHANGE], ALTERNATING, r"out of turn \(at turn 1, the system prompt\)"),
        ({"messages": EXCHANGE, "tools": [{"name": "open"}]}, PLAIN, "does not print the tool 'open'"),
        ({"messages": EXCHANGE, "chat_template_kwargs": {"tone": "dry"}}, PLAIN, "has no option 'tone'"),
        ({"messages": EXCHANGE, "chat_template_kwargs": {"add_generation_prompt": True}}, PLAIN, "has no option"),
        ({"prompt": "a", "completion": "b", "system": "Rhyme"}, PLAIN, "would leave out system"),
        ({"question": "c", "answer": "d", "history": [["a", "b"]]}, None, "pass --chat_template"),
        ({"question": "c", "answer": "d", "history": [["a"]]}, PLAIN, "each round of history"),
        ([user("a"), assistant("b", mask=1)], PLAIN, "the key 'mask', which may say whether to train it"),
        ([user("a"), assistant("b", train_detail=[{"end_offset": 1}])], PLAIN, "the key 'train_detail'"),
        ([user("a"), assistant("b", weight=0.5)], PLAIN, "has weight '0.5'"),
        ([user("a"), assistant("b", loss=True, masked=True)], PLAIN, "another that says not to"),
        ([user("a", train=True), assistant("b")], PLAIN, "turn 1 of messages is marked to be trained"),
        ([user("a"), assistant([{"text": "b", "train": False}])], PLAIN, "a part of turn 2 of messages is marked"),
        ([user("a"), assistant("b", value="c")], PLAIN, "has content and value, which differ"),
        ([ASK, assistant(tool_calls=[{"name": "open", "what": "door"}])], PLAIN, "has what beside its name"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "{" not in value else "",
)
def test_a_piece_that_would_be_lost_is_named(row, source, message):
    with pytest.raises(QtrainError, match=message):
        texts(row, source)


def test_the_examples_of_one_chat_have_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "CHAT_CHARACTERS", 1000)
    with pytest.raises(QtrainError, match="needs an example for each answer"):
        texts([user("a"), assistant("<think>hm</think>b")] * 20, KEEPS_LAST_REASONING)


def test_a_template_that_never_reasons_takes_a_row_that_turns_reasoning_off():
    encoder = Encoder(tiny_tokenizer())
    rows = [{"messages": EXCHANGE, "chat_template_kwargs": options} for options in ({}, {"enable_thinking": False})]
    plain, switched = (encoder.encode(understand(row)).ids.tolist() for row in rows)
    assert switched == plain
