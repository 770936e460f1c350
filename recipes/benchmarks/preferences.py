"""Time a step of TRL's DPO and GRPO trainers, and sampling alone, on random words.

    python recipes/benchmarks/preferences.py dense/model/folder dpo grpo sampling

dpo        4 pairs, with prompts of 768 tokens and answers of 128 to 256
grpo       4 prompts of 512 tokens, each with 8 answers of 256, which it samples
sampling   the same with 16 answers each, so 64 rows; its limit is one read of the weights a step, at the rate of a copy

The model is rounded to `int4`, and has rank-16 adapters on every projection. The trainers keep their other defaults,
but for `logging_nan_inf_filter`, which waits for each backward pass and which Unsloth turns off.
The first loss must be ln 2 for DPO and 0 for GRPO.
"""

import argparse
import json
import math
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TrainerCallback

import qtrain

STEPS = {"DPO": (12, 24), "GRPO": (2, 2)}  # to warm up, which records the usual sizes, and to time
FIRST_LOSS = {"DPO": math.log(2), "GRPO": 0.0}  # while the policy is its reference
PROMPTS, PROMPT_TOKENS, ANSWER_TOKENS = 4, 512, 256
SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
Result = dict[str, float]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(TrainerCallback):
    def __init__(self, warmup: int) -> None:
        self._warmup, self.ends = warmup, list[float]()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step in (self._warmup, state.max_steps):
            self.ends.append(now())


def words(model: Any, count: int) -> str:
    return "".join(f" w{random.randrange(len(SPECIAL), model.config.vocab_size)}" for _ in range(count))


def tokenizer_of(model: Any) -> Any:
    names = [*SPECIAL.values(), *(f"w{index}" for index in range(len(SPECIAL), model.config.vocab_size))]
    tokenizer = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL)


def train(objective: str, model: Any, rows: list[Any], settings: dict[str, Any], **inputs: Any) -> Result:
    warmup, timed = STEPS[objective]
    on_gpu, watch = torch.cuda.is_available(), Stopwatch(warmup)
    settings |= {"max_steps": warmup + timed, "logging_first_step": True, "logging_nan_inf_filter": False}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    inputs |= {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer_of(model), "callbacks": [watch]}
    with tempfile.TemporaryDirectory() as folder:
        arguments = getattr(trl, f"{objective}Config")(folder, bf16=on_gpu, use_cpu=not on_gpu, **settings)
        trainer = getattr(trl, f"{objective}Trainer")(model, args=arguments, **inputs)
        trainer.train()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    if not abs((loss := trainer.state.log_history[0]["loss"]) - FIRST_LOSS[objective]) < 1e-3:
        sys.exit(f"the first loss is {loss}, and should be {FIRST_LOSS[objective]:.4f}")
    return {"step_s": round((watch.ends[1] - watch.ends[0]) / timed, 3)}


def dpo(model: Any) -> Result:
    def answer() -> str:
        return words(model, random.randint(128, 256) - 1)  # and the end of text

    count = PROMPTS * sum(STEPS["DPO"])
    rows = [{"prompt": words(model, 768), "chosen": answer(), "rejected": answer()} for _ in range(count)]
    return train("DPO", model, rows, {"per_device_train_batch_size": PROMPTS})


def grpo(model: Any) -> Result:
    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert set(map(len, completion_ids)) == {ANSWER_TOKENS}
        return [statistics.mean(ids) / model.config.vocab_size for ids in completion_ids]

    rows = [{"prompt": words(model, PROMPT_TOKENS)} for _ in range(PROMPTS * sum(STEPS["GRPO"]))]
    settings = {"per_device_train_batch_size": 8 * PROMPTS, "num_generations": 8}
    lengths = {"max_completion_length": ANSWER_TOKENS, "generation_kwargs": {"min_new_tokens": ANSWER_TOKENS}}
    return train("GRPO", model, rows, settings | lengths, reward_funcs=reward)


@torch.no_grad()
def sampling(model: Any) -> Result:
    prompts = torch.randint(model.config.vocab_size, (PROMPTS, PROMPT_TOKENS), device=model.device)
    options = {"max_new_tokens": ANSWER_TOKENS, "eos_token_id": None, "num_return_sequences": 16, "top_k": 20}
    for _ in range(2):  # the first compiles the kernels
        started = now()
        ids = model.eval().generate(input_ids=prompts, attention_mask=prompts * 0 + 1, do_sample=True, **options)
        seconds = now() - started

    # One pass over a whole row must rank its tokens high. Random layers amplify rounding, so not among the first 20.
    logits = model(input_ids=ids[-1:]).logits[0, PROMPT_TOKENS - 1 : -1]
    ranks = (logits > logits.gather(1, ids[-1, PROMPT_TOKENS:, None])).sum(1)
    if ranks.max() > max(20, model.config.vocab_size // 200):
        sys.exit(f"the answer is wrong: it has tokens of ranks up to {ranks.max()}")

    embedding = set() if model.config.tie_word_embeddings else set(model.get_input_embeddings().parameters())
    read = sum(weight.nbytes for weight in model.parameters() if weight not in embedding)
    limit = len(ids) * copy_rate(model.device) / read
    return {"tokens_per_s": round(len(ids) * ANSWER_TOKENS / seconds), "limit": round(limit)}


def copy_rate(device: torch.device) -> float:
    """Bytes read and written in a second."""
    source, target = torch.zeros(2, 2**29, dtype=torch.uint8, device=device)
    started = now()
    for _ in range(20):
        target.copy_(source)
    return 20 * 2 * source.nbytes / (now() - started)


JOBS: dict[str, Callable[[Any], Result]] = {"dpo": dpo, "grpo": grpo, "sampling": sampling}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--compute", default="int8")
    given = parser.parse_args()

    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(qtrain.load(given.model, quantize="int4"), adapters)
    for job in given.jobs:
        random.seed(0)
        print(json.dumps({"job": job} | JOBS[job](qtrain.optimize(model, given.compute))), flush=True)


if __name__ == "__main__":
    main()
