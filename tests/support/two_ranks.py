"""One rank of a two-process run on CPUs: `two_ranks.py WRAPPER FOLDER`. Rank 0 writes what it saw to FOLDER."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import qtrain
from qtrain.fused.memory_plan import MemoryPlan
from qtrain.fused.policy import CODES
from qtrain.training.adapters import add_adapters
from qtrain.training.data.batches import Batching
from qtrain.training.data.encoding import Example
from qtrain.training.planning import set_checkpointing
from qtrain.training.settings import TrainSettings
from qtrain.training.step import train_step
from qtrain_kernels.eight_bit.cast import LARGEST_CODE

# Without these, ZeRO-3 leaves a tiny model gathered, and a missing fetch would go unseen.
ZERO_3 = dict.fromkeys(
    ["param_persistence_threshold", "max_reuse_distance", "max_live_parameters", "prefetch_bucket_size"], 0
)

# Compute, and who recomputes.
VARIANTS = [("exact", None), ("exact", "transformers"), ("exact", "qtrain"), ("int8", None), ("int8", "qtrain")]


def build_model(folder, compute="exact", recomputer=None):
    base = qtrain.load(folder, device="cpu")
    torch.manual_seed(0)
    model = qtrain.optimize(add_adapters(base, TrainSettings(lora_rank=4)), compute).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.02)
    set_checkpointing(model, recomputer == "transformers")
    if recomputer == "qtrain":
        MemoryPlan(0, 2, 0, tile=5).apply(base)
    return model


def run_steps(accelerator, model, optimizer, batching):
    """Rows have 1 or 9 targets, and the last step has one row, which leaves a rank with none."""
    generator = np.random.default_rng(0)
    examples = [Example(generator.integers(3, 256, 12), np.arange(12) >= (11 if row % 2 else 3)) for row in range(9)]
    return [train_step(accelerator, model, optimizer, batching.step(rows), 0) for rows in batching.arrange(examples)]


def packed_bytes(model):
    parts = [parameter for name, parameter in model.named_parameters() if name.endswith("qweight")]
    return sum((p.to_local() if isinstance(p, DTensor) else getattr(p, "ds_tensor", p)).nbytes for p in parts)


def start_accelerator(wrapper):
    PartialState(cpu=True)
    if wrapper != "zero3":
        return Accelerator(cpu=True)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a C++ build of minutes
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    zero = {"stage": 3} | {f"stage3_{key}": value for key, value in ZERO_3.items()}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    plugin = DeepSpeedPlugin(hf_ds_config=config | {"gradient_clipping": 0.0}, zero3_init_flag=False)
    return Accelerator(deepspeed_plugin=plugin)


def sgd(model):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)


def wrap(wrapper, accelerator, model):
    if wrapper != "fsdp2":
        return accelerator.prepare(model, sgd(model))
    mesh, base = init_device_mesh("cpu", (2,)), model.get_base_model()
    for unit in (*base.model.layers, base.lm_head, model):
        fully_shard(unit, mesh=mesh)
    return model, sgd(model)


def observe(wrapper, accelerator, folder, variant):
    model = build_model(folder, *variant)
    whole = packed_bytes(model)
    model, optimizer = wrap(wrapper, accelerator, model)
    updates = run_steps(accelerator, model, optimizer, Batching(12, False, 1, 2, accelerator.process_index, 2))
    kind = "FSDPModule" if isinstance(model, FSDPModule) else type(model).__name__
    share = packed_bytes(model) / whole
    accelerator.free_memory()
    return {"world_size": accelerator.num_processes, "wrapper": kind, "share": share, "updates": updates}


def main(wrapper, folder):
    accelerator = start_accelerator(wrapper)
    CODES["int8"], LARGEST_CODE[torch.float32] = torch.float32, 1.0  # rounds nothing, so exact updates are expected
    results = [observe(wrapper, accelerator, folder, variant) for variant in VARIANTS]
    if accelerator.is_main_process:
        Path(folder, "results.json").write_text(json.dumps(results))
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
