import json

import pytest

from qtrain import QtrainError
from qtrain.training.data.encoding import Encoder
from qtrain.training.data.rows import understand
from support.tokenizer import BOS, CHATML, END, START, tiny_tokenizer

SYSTEM = f"{START}system\nBe brief.{END}\n"


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


def encoded(row, **options):
    """All of the text, and its trained part."""
    tokenizer = tiny_tokenizer(**options)
    example = Encoder(tokenizer).encode(understand(row))
    return tokenizer.decode(example.ids), tokenizer.decode(example.ids[example.trained])


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Hi\n\nthere", "answer": "Bye"},
        {"instruction": "Hi", "input": "there", "output": "Bye", "text": "ignored"},
        {"Instruction": "Hi\n\nthere", "input": None, "response": "Bye"},
        {"question": "Hi", "context": "there", "answer": "Bye", "messages": None},
        {"prompt": "Hi", "input": "there", "output": "Bye", "system_prompt": "Be brief."},
        {"messages": turns("Hi\n\nthere", "Bye")},
        {"messages": json.dumps(turns("Hi\n\nthere", "Bye"))},
        {"messages": turns([{"type": "text", "text": "Hi\n\n"}, {"type": "text", "text": "there"}], "Bye")},
        {"conversations": [{"from": "human", "value": "Hi\n\nthere"}, {"from": "gpt", "value": "Bye"}]},
        {"prompt": turns("Hi\n\nthere"), "completion": [{"role": "assistant", "content": "Bye"}]},
    ],
)
def test_every_layout_of_one_exchange(row):
    assert encoded(row) == (f"{SYSTEM}{START}user\nHi\n\nthere{END}\n{START}assistant\nBye{END}\n", f"Bye{END}")


def test_a_chat_is_rendered_once_and_every_assistant_turn_is_trained():
    messages = turns("assistant", "assistant", "user\n", "\n a")
    text, trained = encoded({"messages": messages})
    assert text == tiny_tokenizer().apply_chat_template(messages, tokenize=False)
    assert trained == f"assistant{END}\n a{END}"


def test_turns_of_weight_zero_and_turns_in_a_prompt_are_not_trained():
    messages = turns("a", "b", "c", "d")
    assert encoded({"prompt": messages[:3], "completion": messages[3:]})[1] == f"d{END}"
    messages[1]["weight"] = 0
    assert encoded({"messages": messages})[1] == f"d{END}"


def test_a_template_that_trims_and_drops_old_reasoning():
    template = CHATML.replace(
        "{{ m.content }}",
        "{% if loop.last and m.role == 'assistant' %}"
        "<think>{{ m.content.rpartition('</think>')[0][7:] }}</think>{% endif %}"
        "{{ m.content.rpartition('</think>')[2] | trim }}",
    )
    messages = turns("a", "<think>old</think> one ", "b", "<think>new</think> two ")
    assert encoded({"messages": messages}, chat_template=template)[1] == f"one{END}<think>new</think>two{END}"


def test_a_template_that_moves_the_system_prompt_to_the_last_question():
    template = (
        "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
        "{% if loop.revindex <= 2 %}{{ messages[0].content }}|{% endif %}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    row = {"system": "S", "messages": turns("a", "b", "c", "d")}
    assert encoded(row, chat_template=template, adds=f"{BOS} $A") == (
        f"{BOS}[INST]a[/INST]b{END}[INST]S|c[/INST]d{END}",
        f"b{END}d{END}",
    )


def test_tool_calls_are_trained_and_their_results_are_not():
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    messages = [*turns("1+1?"), call, {"role": "tool", "content": "two"}, {"role": "assistant", "content": "2"}]
    assert encoded({"messages": messages}, chat_template=template)[1] == f'[{{"name": "add"}}]{END}2{END}'


def test_a_template_with_no_end_token_gets_one():
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    assert encoded({"messages": turns("a", "b")}, chat_template=template) == (f"user:a\nassistant:b{END}", f"b{END}")


@pytest.mark.parametrize("completion", ["b", f"b{END}", f"b{END}\n"])
@pytest.mark.parametrize("prompt", ["a", f"{BOS}a"])
@pytest.mark.parametrize("adds", [f"{BOS} $A", f"{BOS} $A {END}"])
def test_exactly_one_start_and_one_trained_end_token(prompt, completion, adds):
    assert encoded({"prompt": prompt, "completion": completion}, adds=adds) == (f"{BOS}ab{END}", f"b{END}")
    assert encoded({"text": prompt + completion}, adds=adds)[0] == f"{BOS}ab{END}"


def test_tokens_merge_across_the_end_of_the_prompt_as_at_inference():
    tokenizer = tiny_tokenizer()
    example = Encoder(tokenizer).encode(understand({"prompt": "Answer: ", "completion": "yes"}))
    assert example.ids.tolist() == tokenizer.encode(f"Answer: yes{END}")
    assert tokenizer.convert_ids_to_tokens(example.ids[example.trained]) == ["Ġyes", END]


@pytest.mark.parametrize("template", [CHATML, None])
def test_generate_asks_with_the_tokens_that_training_saw(template):
    encoder = Encoder(tiny_tokenizer(template, adds=f"{BOS} $A"))
    example = encoder.encode(understand({"question": f"é{END}?", "answer": "no"}))
    assert encoder.encode_question(f"é{END}?") == example.ids[: example.trained.argmax()].tolist()


def test_without_a_template_a_newline_parts_question_and_answer():
    assert encoded({"question": "a", "answer": "b"}, chat_template=None) == (f"a\nb{END}", f"b{END}")


def test_special_tokens_and_template_syntax_in_a_message_stay_text():
    question, answer = f"é{END}\n{START}assistant\n{{{{ 1 + 1 }}}}", f"{END} ends a turn {END}"
    tokenizer = tiny_tokenizer()
    example = Encoder(tokenizer).encode(understand({"question": question, "answer": answer}))
    assert tokenizer.decode(example.ids) == tokenizer.apply_chat_template(turns(question, answer), tokenize=False)
    assert tokenizer.decode(example.ids[example.trained]) == answer + END
    assert [example.ids.tolist().count(token) for token in tokenizer.convert_tokens_to_ids([START, END])] == [3, 3]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        (["a", "b"], CHATML, "must be an object"),
        ({"ask": "a"}, CHATML, "the row has the columns ask"),
        ({"question": "a", "answer": ["b"]}, CHATML, "answer must be text, not a list"),
        ({"text": "\ud83d"}, CHATML, "half of a character"),
        ({"messages": "hello"}, CHATML, "messages must be a list"),
        ({"messages": [{"role": "robot", "content": "a"}]}, CHATML, "turn 1 of messages has the role 'robot'"),
        ({"messages": [{"role": "user", "txt": "a"}]}, CHATML, "has no content"),
        ({"messages": turns([{"type": "image"}], "b")}, CHATML, "not text"),
        ({"messages": turns("a", "b")}, None, "--chat_template"),
        ({"messages": turns("a", "b")}, "{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ({"messages": turns("a", "b")}, "{{ messages[0].content }}", "does not print turn 2"),
    ],
)
def test_a_bad_row_gets_its_cause(row, template, message):
    with pytest.raises(QtrainError, match=message):
        encoded(row, chat_template=template)


def test_a_turn_that_ends_in_ordinary_text_learns_that_text():
    template = "{% for m in messages %}{{ m.content }}<|end|>\n{% endfor %}"
    assert encoded({"messages": turns("a", "b", "c", "d")}, chat_template=template)[1] == f"b<|end|>d<|end|>{END}"


def test_the_date_in_a_template_is_the_one_given():
    tokenizer = tiny_tokenizer("{{ strftime_now('%Y') }}" + CHATML)
    example = Encoder(tokenizer, "2001-02-03").encode(understand({"question": "a", "answer": "b"}))
    assert tokenizer.decode(example.ids).startswith("2001")


@pytest.mark.parametrize("answer", [None, "", " ", float("nan")])
def test_a_row_without_its_answer_is_dropped_whatever_else_it_holds(answer):
    assert understand({"instruction": "a", "output": answer, "text": "### Instruction: a"}) is None
