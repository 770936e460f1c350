"""The chat templates of published models, as TRL ships them."""

import importlib.metadata
import importlib.util
import re
from pathlib import Path

import pytest

from qtrain import QtrainError
from qtrain.data.encoding import Encoder
from support.cases import slow
from support.chats import assistant, bracketed, call, developer, examples_of, result, system, user
from support.tokenizer import tiny_tokenizer

TRL = importlib.util.find_spec("trl")  # importing it takes seconds
TEMPLATES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
IS_TABULATED = bool(TRL) and importlib.metadata.version("trl").startswith("1.20.")  # later ones add templates
MARKUP = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>")
# What a model is stopped at. GLM's turns end where the next begins, and Gemma 4's calls where the result does.
END_TOKEN = re.compile(
    r"(<\|(im_end|eot_id|eot|end|return|call|user|observation|END_OF_TURN_TOKEN|content_model_end_sampling)\|>"
    r"|</s>|</assistant>|<end_of_(turn|utterance)>|<turn\|>|<\|tool_response>|<.end.of.sentence.>)\Z"
)
OWN_END_TOKENS = ("<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>")  # these follow another closer

TRAINED = re.compile(r"Trained_[a-z\d]+")
TOOL = {"name": "Seen_tool", "description": "Seen_purpose", "parameters": {"type": "object", "properties": {}}}
CALLING = [user("Seen_1"), assistant(tool_calls=[call("light", room="Trained_argument")])]
ROWS = {
    "plain": [user("Seen_1"), assistant("Seen_2", weight=0), *(user("Seen_3"), assistant("Trained_4")) * 2],
    "system": [system("Seen_rule"), user("Seen_1"), assistant("Trained_2")],
    "developer": [developer("Seen_rule"), user("Seen_1"), assistant("Trained_2")],
    "think tags": [user("Seen_1"), assistant("<think>\nTrained_thought\n</think>\n\nTrained_2")],
    "reasoning": [
        *(user("Seen_1"), assistant("Trained_2", reasoning_content="Trained_thought")),
        *(user("Seen_3"), assistant("Trained_4", reasoning_content="Trained_afterthought")),
    ],
    "tools": {"messages": [user("Seen_1"), assistant("Trained_2")], "tools": [TOOL]},
    "last call": CALLING,
    "tool round": [*CALLING, result("Seen_result"), assistant("Trained_4")],
}

NO_SYSTEM = "gemma mistral_v3"
PLAIN_ONLY = (
    "cohere2? gemma3? idefics[23] llama3 llama3_1_v2 llava_next mistral(_v[23])? phi3(_5)? phi4 qwen2(_base|_5_vl)? "
    "smollm2 smolvlm(_v2)?"
)
NO_REASONING = (
    f"{PLAIN_ONLY} deepseekv3_v[34] gemma4(_v[2346789])? lfm2(_v2)? llama3_[12] olmo3_instruct.* phi4_mini.* qwen2_5.* "
    "qwen3_(coder.*|instruct_2507|vl)"
)
NO_TOOLS = f"{PLAIN_ONLY} deepseek_r1.* deepseekv3.*"
NO_CALLS = f"{PLAIN_ONLY} deepseek_r1.* deepseekv3_v3 lfm2(_v3)? olmo3_think.* phi4_mini.*"
# For each kind of row: the templates that have no place for it, and what the stop must name.
STOPS = {
    "system": (NO_SYSTEM, "turn 1, the system prompt"),
    "developer": (NO_SYSTEM, "turn 1, the developer's instructions"),
    "reasoning": (NO_REASONING, "the reasoning in turn"),
    "tools": (NO_TOOLS, "the tool 'Seen_tool'"),
    "last call": (NO_CALLS, "the tool call in turn 2"),
    "tool round": (NO_CALLS, r"the tool call in turn 2|\(at turn [34]"),
}


def is_a_variant(path):
    """A revision of another template, or TRL's copy of one with the answers marked."""
    plain = re.sub(r"(_v\d+)?(_training)?$", "", path.stem)
    return plain != path.stem and path.with_stem(plain) in TEMPLATES


def encoder_for(source):
    tokenizer = tiny_tokenizer(source)
    end = next((token for token in OWN_END_TOKENS if token in source), "</s>")
    tokenizer.add_special_tokens({"eos_token": end})
    tokenizer.add_tokens(sorted(set(MARKUP.findall(source))), special_tokens=True)
    return Encoder(tokenizer)


def assert_survives(row, encoder):
    texts = [bracketed(example, encoder.tokenizer) for example in examples_of(row, encoder)]
    trained = [stretch for text in texts for stretch in re.findall("«(.*?)»", text, re.DOTALL)]
    assert all(word in texts[-1] for word in re.findall(r"Seen_\w+", str(row))), texts
    assert "Seen_" not in "".join(trained), texts
    assert sorted(TRAINED.findall(" ".join(trained))) == sorted(TRAINED.findall(str(row))), texts
    assert all(END_TOKEN.search(stretch) for stretch in trained), texts
    assert not re.search(r"think>\W*<think>", "".join(texts)), texts


@pytest.mark.parametrize(
    "path", [slow(path) if is_a_variant(path) else path for path in TEMPLATES], ids=lambda path: path.stem
)
def test_every_kind_of_turn_survives_or_is_named(path):
    encoder = encoder_for(path.read_text("utf-8"))
    for kind, row in ROWS.items():
        names, piece = STOPS.get(kind, ("", None))
        cannot = bool(re.fullmatch(f"({'|'.join(names.split())})(_training)?", path.stem))
        try:
            assert_survives(row, encoder)
        except QtrainError as error:
            assert piece and re.search(piece, str(error)), kind
            assert cannot or not IS_TABULATED, kind
        else:
            assert not (cannot and IS_TABULATED), kind

    # Training and `qtrain generate` both put the template's own prompt before an answer.
    (example,) = examples_of({"question": "Why?", "answer": "Because."}, encoder)
    asked, tokenizer = encoder.encode_question("Why?"), encoder.tokenizer
    assert asked == example.ids[: example.trained.argmax()].tolist()
    question = [{"type": "text", "text": "Why?"}] if re.match("idefics|llava|smolvlm", path.stem) else "Why?"
    prompt = tokenizer.apply_chat_template([user(question)], tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(example.ids).startswith(prompt)
