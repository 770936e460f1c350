"""What `qtrain data`, `eval`, `generate` and `merge` do. Results go to standard output and the rest to the log."""

import json
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import set_seed

from qtrain.checkpoints.config import read_config
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.load import DTYPES
from qtrain.errors import QtrainError
from qtrain.export.merge import merge
from qtrain.fused.optimize import is_optimized, optimize
from qtrain.training import inputs, run_folder
from qtrain.training.data.batches import Batching
from qtrain.training.data.encoding import Encoder
from qtrain.training.inference import answer, stop_tokens, summed_loss
from qtrain.training.settings import EvalSettings, GenerateSettings, MergeSettings, ShowDataSettings

_LARGEST_ROUNDING_ERROR = 0.2  # relative; running in bfloat16 costs a few hundredths
_PROBE = "A merged model should give the same logits as its base with the adapter. This sentence checks it."


def show_data(settings: ShowDataSettings) -> None:
    settings = inputs.resolve(settings)
    tokenizer = inputs.load_tokenizer(settings)
    for example in inputs.load_examples(settings, Encoder(tokenizer, settings.template_date)):
        text, trained = (
            tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
            for ids in (example.ids, example.ids[example.trained])
        )
        print(json.dumps({"text": text, "trained": trained}))


def evaluate(settings: EvalSettings) -> None:
    settings = inputs.resolve(settings)
    assert settings.max_length is not None
    examples = inputs.load_examples(settings, Encoder(inputs.load_tokenizer(settings), settings.template_date))
    model = optimize(inputs.load_adapted(settings))
    tokens = sum(example.targets for example in examples)
    loss = summed_loss(model, examples, Batching(settings.max_length, packing=is_optimized(model))).item() / tokens
    print(json.dumps({"loss": loss, "perplexity": float(np.exp(loss)), "tokens": tokens}))


def generate(settings: GenerateSettings) -> None:
    settings = inputs.resolve(settings)
    tokenizer = inputs.load_tokenizer(settings)
    encoder = Encoder(tokenizer)
    prompt = encoder.encode_prompt(settings.prompt) if settings.raw else encoder.encode_question(settings.prompt)
    model = inputs.load_adapted(settings)
    set_seed(settings.seed)
    print(answer(model, tokenizer, prompt, settings.max_new_tokens, settings.temperature))


@torch.no_grad()
def merge_adapter(settings: MergeSettings) -> None:
    folder = Path(settings.output_dir).expanduser()
    run_folder.require_replaceable(folder)
    settings = inputs.resolve(settings)
    assert settings.model is not None
    stored = read_config(Folder(settings.model))[0].dtype
    dtype = DTYPES.get(settings.dtype, stored if stored in DTYPES.values() else torch.float32)

    # On the CPU, since the dense model of a base that just fits a GPU does not. In float32, so as to round once.
    tokenizer = inputs.load_tokenizer(settings)
    model = inputs.load_adapted(settings, "float32", "cpu")
    dense = merge(model, dtype)
    probe = tokenizer(_PROBE, return_tensors="pt")["input_ids"]
    expected = model(input_ids=probe).logits
    difference = dense(input_ids=probe).logits - expected
    gap = difference.abs().max()
    if not difference.norm() < _LARGEST_ROUNDING_ERROR * expected.norm():
        raise QtrainError(f"the merged logits are off by up to {gap:.2g}, so nothing was written; try --dtype float32")
    dense.generation_config.eos_token_id = stop_tokens(dense, tokenizer)

    with run_folder.staged(folder) as staging:
        dense.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
    name = str(dtype).removeprefix("torch.")
    print(f"Wrote {folder} in {name}. Largest logit gap to the unmerged model in float32: {gap:.2g}")
