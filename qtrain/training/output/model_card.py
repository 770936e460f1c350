"""The README.md of a run's folder, as the Hub reads it."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import yaml
from huggingface_hub import ModelCardData
from torch import nn

from qtrain.checkpoints.folder import split_revision
from qtrain.layers.packed import Packed
from qtrain.settings import TrainSettings
from qtrain.settings.data import Sources, each_of
from qtrain.training.output.settings_file import SETTINGS_FILE
from qtrain.training.output.summary import PLOT_FILE, Summary

_SHOWN = ["lora_rank", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "rslora", "dora"]
_SHOWN += ["learning_rate", "schedule", "warmup_steps", "weight_decay", "batch_size", "grad_accum", "max_length"]
_SHOWN += ["packing", "seed"]

_CARD = """\
---
{metadata}
---

# {title}

A LoRA adapter for `{base}`, trained with qtrain.

{facts}

## Results

{results}

![The loss at each step]({plot})

## Use

With this folder's path or Hub id as `ADAPTER`:

```bash
qtrain generate --adapter ADAPTER --prompt "Hello"
qtrain merge --adapter ADAPTER --output_dir merged  # a plain model, for any tool
```

```python
import peft, qtrain, transformers

base = qtrain.load({arguments})
base.generation_config = transformers.GenerationConfig.from_pretrained("ADAPTER")  # its stop tokens
{growth}model = peft.PeftModel.from_pretrained(base, "ADAPTER")
```
{caveat}
## Settings

`{settings_file}` has them all. Given to `qtrain train` as `--config`, in the folder where the run began,
it repeats the run.

```yaml
{settings}```
"""
_CAVEAT = """
The adapter was trained against the quantized weights. On the original dense model it gives close, but not the same,
results.
"""


def model_card(
    summary: Summary,
    settings: TrainSettings,
    model: nn.Module,
    facts: Mapping[str, str],
    source: str | None = None,
    vocabulary: int | None = None,
) -> bytes:
    """`facts` are further rows for its first table. `source` is what its example loads, if not `settings.model`.
    `vocabulary` is the number of tokens, if the base has fewer."""
    assert settings.model is not None, "resolve the settings first"
    formats = Counter(module.format.name for module in model.modules() if isinstance(module, Packed))
    is_rounded = settings.quantize != "none"
    weights = "; ".join(name for name, _ in formats.most_common()) or "Dense"
    rows = {"Base weights": weights + f" (rounded at load, by `--quantize {settings.quantize}`)" * is_rounded}
    rows["Data"] = _names(settings.data) or "qtrain's bundled task"
    if settings.teacher:
        rows["Teacher"] = f"{_names(settings.teacher)}; the training loss is the KL divergence from it"
    if settings.eval_data:
        rows["Held-out data"] = _names(settings.eval_data)
    if settings.held_out_share:
        rows["Held-out data"] = f"{100 * settings.held_out_share:g}% of those rows"
    if settings.adapter:
        rows["Began as"] = _names(settings.adapter)

    metadata = ModelCardData(
        base_model=_hub_id(settings.model),
        datasets=list(filter(None, map(_hub_id, each_of(settings.data)))) or None,
        library_name="peft",
        pipeline_tag="text-generation",
        tags=["lora", "qtrain"],
    )
    shown = {name: getattr(settings, name) for name in _SHOWN}
    return _CARD.format(
        metadata=metadata.to_yaml(),
        title=summary.folder.resolve().name,
        base=_name(settings.model),
        facts=_table(rows | dict(facts)),
        results=_table(summary.results()),
        plot=PLOT_FILE,
        arguments=repr(source or settings.model) + f", quantize={settings.quantize!r}" * is_rounded,
        growth=f"base.resize_token_embeddings({vocabulary})  # for its new tokens\n" if vocabulary else "",
        caveat=_CAVEAT if formats else "",
        settings_file=SETTINGS_FILE,
        settings=yaml.safe_dump(shown, sort_keys=False, default_flow_style=None),
    ).encode(errors="replace")


def _hub_id(source: str) -> str | None:
    """The Hub refuses a card that names a local path. A GGUF file follows its id."""
    found = re.fullmatch(r"([\w.-]+(?:/[\w.-]+)?)(?:/.+\.gguf)?", split_revision(source)[0], re.IGNORECASE)
    return found[1] if found and not Path(source).exists() else None


def _names(sources: Sources) -> str:
    return ", ".join(f"`{_name(source)}`" for source in each_of(sources))


def _name(source: str) -> str:
    return split_revision(source)[0] if _hub_id(source) else Path(source).absolute().name


def _table(rows: Mapping[str, str]) -> str:
    cells = {title: value.replace("|", r"\|") for title, value in rows.items()}
    return "\n".join(["| | |", "|---|---|", *(f"| {title} | {value} |" for title, value in cells.items())])
