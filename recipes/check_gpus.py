"""Check every way of using several GPUs against one process, on a small random mixture of experts.

    accelerate launch --config_file recipes/accelerate/ddp.yaml --num_processes 8 recipes/check_gpus.py

Each line compares every adapter tensor's gradient with one process's, and gives the worst cosine and ratio of lengths.
Then come the speed of all processes together, and the bytes that the first sends in a step. It downloads nothing, and
fails if a gradient is wrong.
"""

import argparse
import gc
import math
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import patch_environment, set_seed
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import qtrain
from qtrain.data.batches import Batching, Step
from qtrain.data.encoding import Example
from qtrain.distributed import enable_expert_parallel, enable_sequence_parallel
from qtrain.distributed.agreement import from_every_rank
from qtrain.distributed.traffic import Traffic
from qtrain.settings import TrainSettings
from qtrain.training import launch
from qtrain.training.adapters import add_adapters
from qtrain.training.planning import prepare
from qtrain.training.step import train_step

LEAST_COSINE, MOST_LENGTH_ERROR = 0.95, 0.05  # rounding sends some tokens to other experts; a lost rank costs far more
VOCABULARY, WARMUP, TIMED = 1024, 2, 3
FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
ZERO3 = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}
SETTINGS = TrainSettings(compute="exact", max_grad_norm=0, adapt_experts=True)

Mode = tuple[str, dict[str, str], dict[str, Any]]  # a name, the launcher's variables, and the trainer's settings


def modes(accelerator: Accelerator) -> Iterator[Mode]:
    ranks = accelerator.num_processes
    yield "DDP", {}, {}
    yield "FSDP2", FSDP2, {}
    if ranks > 2 and ranks % 2 == 0:
        yield "FSDP2, two replicas", FSDP2, {"shard_over": ranks // 2}
    for codec in ("none", "fp8", "int8"):
        yield f"Rows split, {codec}", {}, {"sequence_parallel": ranks, "sp_codec": codec}
    for codec in ("none", "fp8", "int8"):
        yield f"Experts shared, {codec}", {}, {"expert_parallel": ranks, "ep_codec": codec}
    yield "Both in fp8, FSDP2", FSDP2, {"sequence_parallel": ranks, "expert_parallel": ranks}
    if find_spec("deepspeed") and (accelerator.device.type == "cpu" or torch.distributed.get_backend() == "nccl"):
        yield "ZeRO-3", ZERO3, {}
    else:
        accelerator.print("ZeRO-3 is not checked: it needs DeepSpeed, and a GPU for each process.")


def write_model(folder: str, width: int, ranks: int) -> None:
    set_seed(0)
    sizes = {"hidden_size": width, "moe_intermediate_size": width // 2, "head_dim": width // 16}
    config = Qwen3MoeConfig(vocab_size=VOCABULARY, num_hidden_layers=2, num_attention_heads=16, **sizes)
    config.num_experts, config.num_experts_per_tok = math.lcm(16, ranks), 4
    # Not by save_pretrained, which writes only on the first rank.
    save_file(
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict(), f"{folder}/model.safetensors"
    )
    config.to_json_file(f"{folder}/config.json")


def adapted_model(folder: str, settings: TrainSettings) -> nn.Module:
    set_seed(0)
    model = add_adapters(qtrain.load(folder, "int4", expert_parallel=settings.expert_parallel), settings)
    set_seed(0)
    for name, weight in model.named_parameters():
        if "lora_" in name:  # with a B of zeros, A would get no gradient
            weight.data.copy_(0.02 * torch.randn(weight.shape))
    return qtrain.optimize(model).train()


def step_of(rows: np.ndarray, rank: int, ranks: int) -> Step:
    batching = Batching(rows.shape[1], True, len(rows) // ranks, 1, rank, ranks)
    return batching.step([[Example(row, row >= 0)] for row in rows])


def gradient_alone(model: nn.Module, rows: np.ndarray, accelerator: Accelerator) -> list[Tensor]:
    for row in torch.from_numpy(rows).long().to(accelerator.device).split(1):
        with accelerator.autocast():
            loss = model(input_ids=row, labels=row).loss
        (loss / len(rows)).backward()
    return [weight.grad.cpu() for weight in model.parameters() if weight.grad is not None]


def worst(actual: list[Tensor], expected: list[Tensor]) -> tuple[float, float]:
    """The cosine and the ratio of lengths. NaN is worse than any number."""
    pairs = [(x.flatten().double(), y.flatten().double()) for x, y in zip(actual, expected, strict=True)]
    cosines = torch.stack([torch.cosine_similarity(x, y, dim=0, eps=0) for x, y in pairs])
    ratios = torch.stack([x.norm() / y.norm() for x, y in pairs])
    return cosines.min().item(), ratios[(ratios - 1).abs().argmax()].item()


def run_mode(
    folder: str, variables: dict[str, str], settings: TrainSettings, rows: np.ndarray
) -> tuple[list[Tensor], float, int]:
    """Return the first step's gradient, which only the first rank has; the seconds of a step; and its bytes."""
    with patch_environment(**variables):
        strategy = launch.start(settings)
    model, split = adapted_model(folder, settings), settings.sequence_parallel
    enable_sequence_parallel(model, split, settings.sp_codec)
    if settings.expert_parallel > 1:
        enable_expert_parallel(model, codec=settings.ep_codec)
    step = step_of(rows, strategy.accelerator.process_index // split, strategy.accelerator.num_processes // split)
    prepare(strategy := strategy.suited_to(model), model, settings, split, rows.shape[1], rows.shape[1])

    train_step(strategy, step)
    share, states = 1 - strategy.optimizer.defaults["betas"][0], strategy.gather()[1]["state"]
    gradient = [states[index]["exp_avg"] / share for index in sorted(states)]  # as each wrapper gave it to AdamW
    with Traffic() as traffic:
        train_step(strategy, step)
    seconds = []
    for _ in range(WARMUP + TIMED):
        started = time.perf_counter()
        train_step(strategy, step)
        seconds.append(time.perf_counter() - started)
    strategy.close()
    return gradient, float(np.median(seconds[WARMUP:])), traffic.bytes


def main() -> None:
    is_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192 if is_gpu else 32, help="for each process")
    parser.add_argument("--width", type=int, default=2048 if is_gpu else 128, help="of the model")
    given, accelerator, wrong = parser.parse_args(), launch.start(SETTINGS).accelerator, []
    if accelerator.num_processes < 2:
        parser.error("start it on two processes or more, with accelerate launch")
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed's would fill the table
    rows = np.random.default_rng(0).integers(VOCABULARY, size=(accelerator.num_processes, given.tokens), dtype=np.int32)

    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, given.width, accelerator.num_processes)
        expected = gradient_alone(adapted_model(folder, SETTINGS), rows, accelerator)
        accelerator.print(f"{'Mode':24}{'Cosine':>10}{'Length':>10}{'Tokens/s':>12}{'MB sent':>10}")
        for name, variables, settings in modes(accelerator):
            gradient, seconds, sent = run_mode(folder, variables, replace(SETTINGS, **settings), rows)
            gc.collect()
            if accelerator.is_main_process:
                cosine, length = worst(gradient, expected)
                print(
                    f"{name:24}{cosine:10.5f}{length:10.4f}{rows.size / seconds:12,.0f}{sent / 1e6:10.2f}", flush=True
                )
                wrong += [name] * (not (cosine > LEAST_COSINE and abs(length - 1) < MOST_LENGTH_ERROR))
    wrong = from_every_rank(wrong)[0]
    accelerator.end_training()
    if wrong:
        sys.exit(f"The gradient is wrong under: {'; '.join(wrong)}.")


if __name__ == "__main__":
    main()
