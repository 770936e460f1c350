"""Measures the inputs of a merged model's linear layers. Only one block at a time is dense."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel

from qtrain.errors import located
from qtrain.export.merge import fill_merged, untied_skeleton
from qtrain.layers.embedding import QuantEmbedding
from qtrain.model_parts import decoder_layers
from qtrain.quantize.blockwise import Shell
from qtrain.quantize.hessians import damped, hessian_at, input_groups


def damped_hessians(
    source: PreTrainedModel, names: Collection[str], windows: Tensor, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """For those of the named layers that are inside a block. `source` has its adapters, and is on the CPU."""
    model = untied_skeleton(source, torch.float32)
    blocks = decoder_layers(model)
    inside = {part for block in blocks.values() for part in block.modules()}
    for name, part in [(name, part) for name, part in model.named_modules() if part not in inside]:
        if isinstance(part, nn.Embedding) and isinstance(table := source.get_submodule(name), QuantEmbedding):
            model.set_submodule(name, table)  # Gemma 4's table of per-layer inputs would take 10 GB
        else:
            fill_merged([(name, part)], source, torch.float32)

    for index, (prefix, block) in enumerate(tqdm(blocks.items(), unit="block")):
        fill_merged((parts := dict(block.named_modules(prefix=prefix))).items(), source, torch.float32)
        block.to(device)
        if index == 0:
            shell = Shell(model, list(blocks.values()), windows[0], device)
            hidden = shell.embed(windows)
        call = shell.calls[index]
        for group in input_groups(call, {name: parts[name] for name in parts if name in names}, hidden[0]):
            with located(group[0]):
                hessian = damped(hessian_at(call, parts[group[0]], hidden))
            yield from ((name, hessian) for name in group)
        call.advance(hidden)
        block.to("meta")
