"""One layer of a `CodebookCache`, as transformers knows cache layers."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import CacheLayerMixin

from qtrain.errors import QtrainError
from qtrain.kv.chunks import attend_in_chunks
from qtrain.kv.tokens import Tokens
from qtrain.layers.deferred import Deferred
from qtrain_kernels.kv.attention import attend

_LONGEST_DRAFT = 64  # tokens that `crop` can take from a call and still leave the window whole


class Options(NamedTuple):
    window: int
    exact_prompt: bool | None  # None: only in `generate`
    capacity: int


class CodedLayer(CacheLayerMixin):
    is_sliding = False  # a sliding window is left to the mask
    is_croppable = True
    supports_early_init = False

    def __init__(self, codebooks: Sequence[Tensor], rotary: nn.Module, options: Options, is_first: bool) -> None:
        super().__init__()
        self._codebooks, self._rotary, self._options = codebooks, rotary, options
        self._tokens: Tokens | None = None
        self._is_first, self.is_generating = is_first, False

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy must follow the model's own rotary module, since some change their frequencies as a text grows."""
        twin = copy.copy(self)
        twin._tokens = copy.deepcopy(self._tokens, {id(part): part for part in (self._rotary, *self._codebooks)})
        return twin

    @property
    def nbytes(self) -> int:
        return sum(codebook.nbytes for codebook in self._codebooks) + (self._tokens.nbytes if self._tokens else 0)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._codebooks = [codebook.to(value_states.device) for codebook in self._codebooks]
        self._tokens = Tokens(self._codebooks, self._rotary, value_states, self._options.capacity)
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Deferred, Deferred]:
        """Stores nothing yet: undoing RoPE takes the positions, which only attention is given."""
        deferred = Deferred(partial(_WithoutGradient.apply, self._attend, key_states, value_states))
        return deferred, deferred

    def _attend(
        self, keys: Tensor, values: Tensor, queries: Tensor, mask: Tensor | None, positions: Tensor | None, scale: float
    ) -> Tensor:
        if not self.get_seq_length():
            self.lazy_initialization(keys, values)
        tokens, (window, exact_prompt, _), count = self._tokens, self._options, keys.shape[2]
        assert tokens is not None
        positions = _checked(tokens, keys, values, mask, positions)
        if self._is_first and tokens.length:  # one layer speaks for all, since this waits for the GPU
            _require_later(tokens, mask, positions)
        exact_prompt = self.is_generating if exact_prompt is None else exact_prompt
        start, queries = tokens.length, queries.to(tokens.exact.keys.dtype)
        if count == 1:
            tokens.append(keys, values, positions, mask, window)
            seen = None if mask is None else mask[:, 0, 0].expand(len(keys), -1)
            return attend(queries[:, :, 0], *tokens.coded(), tokens.exact, seen, scale)[:, None]

        tokens.append(keys, values, positions, mask, window + count)
        if exact_prompt and not start and mask is None:
            keys, values = (held[:, :, 1:] for held in tokens.exact[:2])
            out = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=True)
        else:
            out = attend_in_chunks(queries, tokens, mask, scale, window, start if exact_prompt else tokens.length)
        tokens.keep_recent(window + _LONGEST_DRAFT)
        return out.transpose(1, 2)

    def get_seq_length(self) -> int:
        return self._tokens.length if self._tokens else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self._tokens, self.is_initialized = None, False

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise QtrainError(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}")
        if self._tokens and tokens_to_remove:
            self._tokens.drop_last(-int(tokens_to_remove))
            if self._tokens.recent < min(self._options.window, self._tokens.length) - 1:
                warnings.warn("crop passed the exact tokens; the window reads codes until it refills", stacklevel=1)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._tokens:
            self._tokens.change_rows(lambda rows: rows[torch.as_tensor(indices, device=rows.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._tokens:
            self._tokens.change_rows(lambda rows: rows.repeat_interleave(repeats, dim=0))


def _checked(tokens: Tokens, keys: Tensor, values: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
    """The kernels take sizes on trust. Return the positions."""
    batch, heads, _, head_dim = tokens.exact.keys.shape
    if len(keys) != batch:
        raise QtrainError(
            f"the cache holds {batch} rows, but this call has {len(keys)}; reset() it for a new batch, or "
            "batch_repeat_interleave() it for beams"
        )
    if keys.device != tokens.exact.keys.device:
        raise QtrainError(f"the cache's tokens are on {tokens.exact.keys.device}, but the model has moved; reset() it")
    if not keys.shape == values.shape == (batch, heads, count := keys.shape[2], head_dim):
        shapes = f"{list(keys.shape)} and {list(values.shape)}"
        raise QtrainError(f"the codebooks are for {heads} heads of {head_dim}, but keys and values come as {shapes}")
    if positions is None or positions.shape not in [(1, count), (batch, count)]:
        raise QtrainError(
            "a CodebookCache needs a position for each token, which this model does not pass to attention"
        )
    allowed = [(rows, 1, count, tokens.length + count) for rows in (1, batch)]
    if mask is not None and (mask.dtype != torch.bool or mask.shape not in allowed):
        raise QtrainError(f"a CodebookCache takes a padding mask, or a boolean one of shape {list(allowed[1])}")
    return positions


def _require_later(tokens: Tokens, mask: Tensor | None, positions: Tensor) -> None:
    """Each row's first new token must come after all that it sees. Padding, which may not see itself, has no place."""
    held = tokens.coded()[2].positions
    if mask is None:
        is_repeated = held >= positions[:, :1]
    else:
        mask, rows = mask[:, 0].expand(len(held), -1, -1), torch.arange(len(held), device=held.device)
        has_token, first = mask.diagonal(tokens.length, 1, 2).max(1)
        is_seen = mask[rows, first, : tokens.length] & has_token[:, None]
        is_repeated = is_seen & (held >= positions.expand(len(held), -1)[rows, first, None])
    if is_repeated.any():
        raise QtrainError(
            f"the cache already holds {tokens.length} tokens, and this call repeats their positions; pass only the "
            "tokens that follow them, or first crop() or reset() it"
        )


class _WithoutGradient(torch.autograd.Function):
    """A forward pass works outside `no_grad` too, and a backward pass does not quietly skip attention."""

    @staticmethod
    def forward(ctx: Any, work: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return work(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise QtrainError("attention through a CodebookCache has no gradient; train without the cache")
