"""Records a forward and backward pass as a CUDA graph, and replays it: a short pass otherwise waits on Python."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtrain.engine.engine import engine_of
from qtrain.engine.placement import hosted_layers, prefetchers_of
from qtrain.fused.checks import unknown_attention_function
from qtrain.fused.head import is_frozen_linear
from qtrain.fused.lora_modules import adapters_of
from qtrain.fused.state import layer_state
from qtrain.fused.stock import described, first_unknown
from qtrain.layers.embedding import QuantEmbedding
from qtrain.layers.linear import backend_of
from qtrain.model_parts import language_model_of
from qtrain.ops.attention import has_flash_kernel
from qtrain.ops.documents import Documents
from qtrain_kernels.cross_entropy import IGNORED
from qtrain_kernels.runtime import uses_triton
from qtrain_kernels.sizes import next_power_of_2

MOST_TOKENS = 16384  # beyond this the GPU is the slower one
_LEAST_CAPACITY = 32


def why_not_any_graph(model: Any) -> str | None:
    if not (model.device.type == "cuda" and uses_triton(model.device)):
        return "they need a GPU"
    if getattr(getattr(model.base_model, "rotary_emb", None), "rope_type", None) in ("dynamic", "longrope"):
        return "the rotary frequencies depend on the batch"
    if any(backend_of(layer).name == "cpu" for layer in hosted_layers(model)):
        return "some layers multiply on the CPU"
    return None


def why_python_must_run(model: nn.Module) -> str | None:
    """A replay runs none, so it would miss whatever a hook or an unknown module does besides launching kernels."""
    if (part := first_unknown(model)) is not None:
        return f"a graph would not call {described(part)}"
    reason = unknown_attention_function(model)
    return reason and f"a graph would not call {reason}"


def why_not_graphed(adapted: nn.Module, tokens: int) -> str | None:
    model = language_model_of(adapted)
    if reason := why_not_any_graph(model):
        return reason
    if tokens > MOST_TOKENS:
        return "a batch this long does not wait on Python"
    if not (engine := engine_of(model)) or not engine.is_llama:
        return "only Llama, Mistral, Qwen2 and Qwen3 are replayed"
    if not (report := engine.report()).is_all_llama:
        return "parts of the model are on the plain path"
    if type(model.model.embed_tokens) not in (nn.Embedding, QuantEmbedding) or not is_frozen_linear(model.lm_head):
        return "the embedding or the head is being trained"
    if reason := why_python_must_run(model):
        return reason
    if reason := report.unfused.get("loss"):
        return f"the model has {reason}"
    if not has_flash_kernel(model.dtype, model.model.layers[0].self_attn.head_dim, model.device):
        return "packed attention has no kernel for this dtype and GPU"
    recomputed = [layer for layer in model.model.layers if layer_state(layer).recomputation]
    if any(adapter.dropout for layer in recomputed for part in layer.modules() for adapter in adapters_of(part)):
        return "a graph cannot rewind dropout for recomputation"
    return None


class TrainingGraph:
    """Runs passes over batches of at most `rows` by `length` tokens, padded to that.

    Gradients add up in one buffer, of which each parameter's `grad` is a view: zero it, but never drop them.
    """

    def __init__(self, model: nn.Module, rows: int, length: int) -> None:
        engine = engine_of(model)
        assert engine
        engine.is_graphed = True
        self._model, self._engine, self._shape, self._prefetchers = model, engine, (rows, length), prefetchers_of(model)
        self._trained = trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        sizes = [parameter.numel() for parameter in trained]
        self.gradients = trained[0].new_zeros(sum(sizes))
        self._totals = [part.view_as(like) for part, like in zip(self.gradients.split(sizes), trained, strict=True)]
        for parameter, total in zip(trained, self._totals, strict=True):
            parameter.grad = total

        self._capacity = 0  # of documents; 0 while every row has been a single one, which cuDNN attends to faster
        self._inputs: dict[str, Tensor] = {}
        self._replay: Callable[[], Tensor] | None = None

    def __call__(self, batch: dict[str, Tensor], weight: Tensor) -> Tensor:
        """Add the gradient of `weight` times the batch's loss, and return that loss. `batch` is on the CPU."""
        inputs = _padded(batch, *self._shape)
        documents = Documents.find(*self._shape, inputs["position_ids"], None)
        assert documents is not None
        sizes = documents.sizes()
        if documents.cu_seqlens is not None and len(sizes) > self._capacity:
            self._capacity = max(_LEAST_CAPACITY, next_power_of_2(len(sizes) * 5 // 4))
            self.release()
        if self._capacity:
            # The spare documents are empty. Labels already leave out each document's first token.
            spare = [0] * (self._capacity - len(sizes))
            inputs["cu_seqlens"] = torch.tensor([0, *sizes, *spare]).cumsum(0, dtype=torch.int32)
        inputs["weight"] = weight

        if self._engine.is_trial_due:  # it needs the graph's memory, and may choose other matmuls
            self.release()
        if self._replay is None:
            self._inputs = {name: tensor.to(self.gradients.device, copy=True) for name, tensor in inputs.items()}
            loss, self._replay = run_and_capture(self._pass, self.gradients.device)
        else:
            for name, tensor in inputs.items():
                self._inputs[name].copy_(tensor, non_blocking=True)
            loss = self._replay()
        self._engine.tuner.count_pass()
        return loss

    def release(self) -> None:
        """Give back the graph's memory, which nothing else can use. The next batch records it again."""
        self._replay = None

    def _pass(self) -> Tensor:
        inputs = dict(self._inputs)
        weight = inputs.pop("weight")
        documents = Documents.bounded(*self._shape, inputs.pop("cu_seqlens", None))
        loss = self._model(**inputs, documents=documents, use_cache=False).loss
        gradients = torch.autograd.grad(loss * weight, self._trained, materialize_grads=True)
        torch._foreach_add_(self._totals, gradients)  # a few launches, where `backward` makes one for each parameter
        for prefetcher in self._prefetchers:
            prefetcher.release()
        return loss.detach()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device, priority=-1)  # or its small kernels would queue behind a side stream's large ones


def run_and_capture(work: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, Callable[[], Tensor]]:
    """Return one call's result, and a function that repeats it. That call does whatever a graph cannot hold:
    compiling, planning and calibrating."""
    stream = _capture_stream(device)
    torch.cuda.empty_cache()  # each stream has its own cached blocks
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        first = work()
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog may poll from its own thread.
    recording = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    with _no_collection(), torch.cuda.device(device), recording:
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result.clone()

    return first, replay


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old model's pinned memory records events, which a capture would swallow and leave invalid."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _padded(batch: dict[str, Tensor], rows: int, length: int) -> dict[str, Tensor]:
    """Padding continues each row's last document, where no real token sees it."""
    ids = batch["input_ids"]
    padding = (0, length - ids.shape[1], 0, rows - len(ids))
    positions = torch.arange(length).repeat(rows, 1)
    if (given := batch.get("position_ids")) is not None:
        positions[: len(ids)] += given[:, -1:] + 1 - ids.shape[1]
        positions[: len(ids), : ids.shape[1]] = given
    labels = F.pad(batch["labels"], padding, value=IGNORED)
    return {"input_ids": F.pad(ids, padding), "labels": labels, "position_ids": positions}
