"""Regular expressions in other people's files."""

import pytest
from peft import LoraConfig

import qtrain
from qtrain import QtrainError
from qtrain.checkpoints import patterns
from support.gptq import write_gptq_folder
from support.models import tiny_model

ENDLESS = r"(.*.*)*\.router"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 1)


def test_a_gptq_pattern_that_would_never_finish_is_named(impatient, tmp_path):
    write_gptq_folder(tiny_model(), tmp_path, dynamic={"-:lm_head": {}, f"-:{ENDLESS}": {}, ".*": {}})
    with pytest.raises(QtrainError, match=r"the dynamic pattern .*router' takes over"):
        qtrain.load(tmp_path)


@pytest.mark.parametrize("fields", [{"target_modules": ENDLESS}, {"rank_pattern": {ENDLESS: 2}}])
def test_an_adapters_pattern_that_would_never_finish_is_named(fields, impatient):
    with pytest.raises(QtrainError, match=f"the {next(iter(fields))} pattern .*router.* takes over"):
        patterns.require_quick_adapter_patterns(LoraConfig(**fields), dict(tiny_model().named_modules()))


@pytest.mark.parametrize("field", ["exclude_modules", "alpha_pattern", "modules_to_save", "layers_pattern"])
def test_every_field_that_peft_takes_for_a_pattern_is_tried(field):
    config = LoraConfig(target_modules=r"(?i).*\.(q|v)_proj", rank_pattern={"^model.layers.0.*": 2})
    setattr(config, field, {"alpha_pattern": {"(": 2}, "modules_to_save": ["("]}.get(field, "("))
    with pytest.raises(QtrainError, match=f"the {field} pattern .* is not a regular expression: missing"):
        patterns.require_quick_adapter_patterns(config, dict(tiny_model().named_modules()))
