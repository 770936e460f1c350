"""Ollama's `Modelfile`. Its templates are Go's, so one is built from what the chat template prints around turns."""

import json
import logging
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from string import Template

from transformers import GenerationConfig, PreTrainedTokenizerBase

from qtrain.data.chat import ChatTemplate
from qtrain.data.habits import Habits

logger = logging.getLogger(__name__)

_SPOT = "\ufdd0"  # no character, so no template prints it
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_CHAT = Template("""\
$opening
{{- range $$index, $$turn := .Messages }}
{{- $$last := eq (len (slice $$.Messages $$index)) 1 }}
{{- if eq .Role "user" }}$question{{ if $$last }}$asking{{ else }}$before_answer{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $$last }}$after_answer{{ end }}
{{- end }}
{{- end }}""")


def write_modelfile(
    model: Path, tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig, as_chat: bool, today: date
) -> None:
    """Beside the GGUF file `model`. `tokenizer` is that file's."""
    stops = [stops] if isinstance(stops := generation.eos_token_id, int) else stops or []
    lines = [f"FROM ./{model.name}"]
    if not as_chat:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif not tokenizer.chat_template:  # as training lays out a question
        lines.append('TEMPLATE """{{ .Prompt }}{{ "\\n" }}"""')
    elif chat := _in_go(Habits(ChatTemplate.of(tokenizer, today)).template):
        lines.append(f'TEMPLATE """{chat}"""')
    else:
        logger.warning("The chat template has no plain form for Ollama, so add a TEMPLATE to the Modelfile.")

    lines += [f'PARAMETER stop "{tokenizer.decode([token])}"' for token in stops if token < len(tokenizer)]
    sampling = {name: getattr(generation, name) for name in _SAMPLING if generation.do_sample}
    sampling["repeat_penalty"] = generation.repetition_penalty or 1  # Ollama's own default is 1.1
    lines += [f"PARAMETER {name} {value}" for name, value in sampling.items() if value is not None]
    model.with_name("Modelfile").write_text("\n".join(lines) + "\n", "utf-8", newline="\n")


def _in_go(template: ChatTemplate) -> str | None:
    """None unless the template prints every round of a chat alike."""
    try:
        opening, asking = _around(template, ["user"])
        first, before_answer, after_answer, *rest = _around(template, [*["user", "assistant"] * 2, "user"])
    except ValueError:
        return None
    if (first, rest) != (opening, [before_answer, after_answer, asking]):
        return None

    system, start, question = _around(template, ["system", "user", "assistant", "user"]), _go(opening), "{{ .Content }}"
    if system[:3] + system[4:] == [opening, before_answer, after_answer, asking]:  # Mistral's is in the last question
        question = "{{ if and $last $.System }}{{ $.System }}" + _go(system[3]) + "{{ end }}" + question
    else:
        if system[2:] != [before_answer, after_answer, asking]:  # it refuses a system turn, or drops it
            system = [opening, "\n\n"]
        with_system = _go(system[0]) + "{{ .System }}" + _go(system[1])
        start = "{{ if .System }}" + with_system + "{{ else }}" + start + "{{ end }}"
    literals = {"asking": _go(asking), "before_answer": _go(before_answer), "after_answer": _go(after_answer)}
    return _CHAT.substitute(literals, opening=start, question=question)


def _go(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _around(template: ChatTemplate, roles: Sequence[str]) -> list[str]:
    text = template.try_render([{"role": role, "content": _SPOT} for role in roles], ask=True)
    if (tokenizer := template.tokenizer).encode("a")[0] == tokenizer.bos_token_id:  # Ollama adds it then
        text = text.removeprefix(tokenizer.bos_token)
    return text.split(_SPOT)
