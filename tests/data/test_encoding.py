import json

import pytest

from qtrain import QtrainError
from qtrain.data import chat
from qtrain.data.encoding import Encoder
from qtrain.data.examples import read_examples
from qtrain.data.rows import Row, understand
from support.tokenizer import BOS, CHATML, END, START, tiny_tokenizer

WITH_CALLS = "{{ tools | tojson if tools }}" + CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
)
ADD = {"name": "add", "arguments": {"a": 1.5, "é": None}}
ADD_AS_TEXT = ADD | {"arguments": json.dumps(ADD["arguments"])}
SYSTEM = f"{START}system\nBe brief.{END}\n"


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


def encoded(row, **options):
    """All of the text, and its trained part."""
    tokenizer = tiny_tokenizer(**options)
    (example,) = read_examples("data", [Row("line 1", row)], Encoder(tokenizer), 10**6)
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
        {"messages": turns(["Hi\n\n", {"type": "input_text", "text": "there"}], [{"type": None, "text": "Bye"}])},
        {"messages": list(map(json.dumps, turns("Hi\n\nthere", "Bye")))},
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


def with_a_call(call, result):
    return [*turns("1+1?"), call, result, {"role": "assistant", "content": "2"}]


CALL, RESULT = {"role": "assistant", "tool_calls": [ADD]}, {"role": "tool", "content": '{"sum": 2}'}


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (CALL, RESULT),
        (CALL | {"content": None, "tool_calls": [{"type": "function", "function": ADD, "id": None}]}, RESULT),
        (CALL | {"tool_calls": [{"function": ADD_AS_TEXT}]}, RESULT | {"content": {"sum": 2}}),
        (CALL | {"tool_calls": json.dumps([ADD])}, RESULT | {"role": "ipython"}),
        ({"role": "assistant", "function_call": ADD_AS_TEXT}, RESULT | {"role": "function"}),
        ({"from": "function_call", "value": json.dumps(ADD)}, {"from": "observation", "value": '{"sum": 2}'}),
        ({"from": "Function-Call", "value": json.dumps([ADD])}, RESULT | {"role": "function-response"}),
    ],
)
@pytest.mark.parametrize("tools", [[{"type": "function", "function": {"name": "add"}}], '[{"name": "add"}]'])
def test_tool_calls_are_trained_and_their_results_are_not(call, result, tools):
    printed = '{"name": "add", "arguments": {"a": 1.5, "é": null}}'
    assert encoded({"messages": with_a_call(call, result), "tools": tools}, chat_template=WITH_CALLS) == (
        f'[{{"type": "function", "function": {{"name": "add"}}}}]{SYSTEM}{START}user\n1+1?{END}\n'
        f'{START}assistant\n{printed}{END}\n{START}tool\n{{"sum": 2}}{END}\n{START}assistant\n2{END}\n',
        f"{printed}{END}2{END}",
    )


@pytest.mark.parametrize(
    "printing", ["call.function.name + call.function.arguments", "call.function.name ~ call.function.arguments"]
)
def test_a_template_that_takes_arguments_for_text_gets_json(printing):
    template = WITH_CALLS.replace("call.function | tojson", printing)
    trained = encoded({"messages": with_a_call(CALL, RESULT)}, chat_template=template)[1]
    assert trained == f'add{{"a": 1.5, "é": null}}{END}2{END}'


@pytest.mark.parametrize("without_a_call", ["", "{{ raise_exception('a result needs its call') }}"])
def test_a_result_that_is_printed_only_after_its_call_is_not_trained(without_a_call):
    template = (
        "{% for m in messages %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}"
        + without_a_call
        + "{% elif m.tool_calls %}<|im_start|>{{ m.tool_calls[0].function | tojson }}<s>"
        "{% else %}<|im_start|>{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    trained = encoded({"messages": with_a_call(CALL, RESULT)}, chat_template=template)[1]
    assert trained == f"{json.dumps(ADD, ensure_ascii=False)}{BOS}2{END}"


@pytest.mark.parametrize("role", ["gpt", "chatgpt", "bard", "bing", "model", "bot", " Assistant"])
def test_sharegpt_roles(role):
    conversation = [{"from": "system", "value": "S"}, {"from": "human", "value": "a"}, {"from": role, "value": "b"}]
    assert encoded({"conversations": conversation}) == encoded({"System Prompt": "S", "messages": turns("a", "b")})


NUMBERED = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")


@pytest.mark.parametrize("template", [CHATML, NUMBERED])
def test_every_turn_of_a_long_chat_is_found(template):
    messages = turns(*["again", "<think>hm</think>again"] * 30)
    messages[21]["weight"] = messages[23]["weight"] = 0
    assert encoded({"messages": messages}, chat_template=template)[1] == f"<think>hm</think>again{END}" * 28


def test_the_work_on_a_chat_grows_with_its_length_and_no_faster(monkeypatch):
    rendered, render = [], chat.ChatTemplate.render

    def counting(self, messages, *rest, **options):
        rendered[-1] += len(messages)
        return render(self, messages, *rest, **options)

    monkeypatch.setattr(chat.ChatTemplate, "render", counting)
    for exchanges in (40, 400):
        rendered.append(0)
        assert encoded({"messages": turns(*"ab" * exchanges)})[1] == f"b{END}" * exchanges
    assert rendered[1] < 12 * rendered[0]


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
        ({"messages": [*turns("a"), CALL | {"content": "b"}]}, CHATML, "does not print the tool call in turn 2"),
        ({"messages": [CALL | {"tool_calls": [ADD | {"arguments": "{a: 1"}]}]}, WITH_CALLS, "arguments of the tool"),
        ({"messages": [CALL | {"tool_calls": [{"arguments": {}}]}]}, WITH_CALLS, "turn 1 of messages has no name"),
        ({"messages": turns("a", "b"), "tools": [{"\ud83d": 1}]}, WITH_CALLS, "half of a character"),
        ({"messages": turns(*"ab" * 5001)}, CHATML, "10,002 turns, more than the limit of 10,000"),
        ({"messages": turns(*"ab" * 257)}, NUMBERED, "257 answers.*the limit is 256"),
        ({"question": "a", "answer": "b", "Answer": "c"}, CHATML, "two columns are named answer"),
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


def test_a_list_of_arguments_is_printed_as_it_was_typed():
    call = {"role": "assistant", "tool_calls": [{"name": "sh", "arguments": {"argv": ["ls", ">", "f"]}}]}
    row, calls = {"messages": [*turns("Go"), call]}, "{{ call.function | tojson }}"
    printed = WITH_CALLS.replace(calls, "{{ call.function.name }}{{ call.function.arguments.argv }}")
    assert encoded(row, chat_template=printed)[1] == f"sh['ls', '>', 'f']{END}"
    with pytest.raises(QtrainError, match="in a field that the chat template escapes"):
        encoded(row, chat_template=WITH_CALLS.replace("call.function | tojson", "call | tojson(ensure_ascii=True)"))


def test_an_end_token_after_another_closer_is_trained():
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}" + BOS)
    assert encoded({"messages": turns("a", "b", "c", "d")}, chat_template=template)[1] == f"b{BOS}{END}d{BOS}{END}"


def test_words_that_are_printed_after_a_calls_result_are_trained():
    template = (
        "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }}\n{% for call in m.tool_calls %}"
        "{{ call.function.name }}<s>{{ messages | selectattr('role', '==', 'tool') | map(attribute='content') | join }}"
        "{% endfor %}{{ m.content }}{{ '' if m.tool_calls and messages[-1] is sameas m else '<|im_end|>' }}{% endfor %}"
    )
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}
    for words in ("", "Checked."):
        messages = [*turns("Go"), call | {"content": words}, {"role": "tool", "content": "RESULT"}]
        assert encoded({"messages": messages}, chat_template=template)[1] == f"add{BOS}" + (words and words + END)


def test_a_row_that_lost_its_output_is_no_document():
    assert understand({"input": "q", "output": "", "text": "### q"}) is None


def test_a_template_that_fails_is_named():
    with pytest.raises(QtrainError, match="the chat template refuses this conversation: division by zero"):
        encoded({"question": "a", "answer": "b"}, chat_template="{{ 1 / 0 }}")
