import json
import re
from datetime import date

import pytest
from transformers import GenerationConfig

from qtrain.export.modelfile import write_modelfile
from support.tokenizer import BOS, CHATML, tiny_tokenizer

NO_SYSTEM = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
CHATML_LITERALS = [
    "<|im_start|>system\n",
    "<|im_end|>\n<|im_start|>user\n",
    "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n",
    *["<|im_end|>\n<|im_start|>assistant\n"] * 2,
    "<|im_end|>\n<|im_start|>user\n",
]


@pytest.fixture
def written(tmp_path):
    def write(template=CHATML, adds="$A", as_chat=True, **sampling):
        generation = GenerationConfig(eos_token_id=[0, 2], **sampling)
        write_modelfile(tmp_path / "m.gguf", tiny_tokenizer(template, adds), generation, as_chat, date(2026, 1, 2))
        return (tmp_path / "Modelfile").read_text("utf-8")

    return write


def literals(modelfile):
    return [json.loads(text) for text in re.findall(r'{{ ("(?:[^"\\]|\\.)*") }}', modelfile)]


def test_it_has_the_file_the_template_and_the_stops(written):
    text = written()
    assert text.startswith("FROM ./m.gguf\n") and literals(text) == CHATML_LITERALS
    assert text.splitlines()[-3:] == [
        f"PARAMETER {it}" for it in ('stop "<s>"', 'stop "<|im_end|>"', "repeat_penalty 1")
    ]


def test_the_start_token_is_printed_only_if_ollama_does_not_add_it(written):
    assert literals(written(BOS + CHATML, adds=f"{BOS} $A")) == CHATML_LITERALS
    assert literals(written(BOS + CHATML))[2] == BOS + CHATML_LITERALS[2]


def test_a_system_prompt_that_the_template_drops_goes_before_the_question(written):
    assert literals(written(NO_SYSTEM))[:3] == ["[user]", "\n\n", "[user]"]


def test_a_system_prompt_stays_in_the_last_question_if_the_template_puts_it_there(written):
    late = "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}{{ m.content }}"
    text = written(NO_SYSTEM.replace("{{ m.content }}", late))
    assert '{{ if and $last $.System }}{{ $.System }}{{ ": " }}{{ end }}{{ .Content }}' in text


def test_quotes_and_braces_stay_text(written):
    text = written(CHATML.replace("Be brief.", """{{ '\"\"\" {{ x }} é %s' }}"""))
    assert text.count('"""') == 2 and '""" {{ x }} é %s' in literals(text)[2]


def test_without_a_template_the_prompt_is_as_training_had_it(written):
    assert 'TEMPLATE """{{ .Prompt }}"""' in written(as_chat=False)
    assert 'TEMPLATE """{{ .Prompt }}{{ "\\n" }}"""' in written(None)


def test_a_template_that_numbers_its_turns_is_left_to_the_user(written, caplog):
    assert "TEMPLATE" not in written("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}")
    assert "add a TEMPLATE" in caplog.text


def test_sampling_is_the_models_own(written):
    text = written(do_sample=True, temperature=0.6, repetition_penalty=1.05)
    assert text.endswith("PARAMETER temperature 0.6\nPARAMETER repeat_penalty 1.05\n")
