"""Attention that reads each request's KV cache where it lies.

transformers wants a batch's keys in one padded tensor, and repeats them for each group of query
heads. Both are copies of the whole KV cache, in every layer of every pass. `SplitStates` has that
tensor's shape and none of its data. It follows the repetition and SDPA without a copy, and turns
into the real tensor for any other operation.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_ALL = slice(None)
_DESCRIPTIONS = {Tensor.size, Tensor.dim} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")
}


def joined(parts: Sequence[Tensor], columns: int) -> Tensor:
    """[requests, heads, columns, width], padded on the left."""
    if len(parts) == 1:
        return parts[0]
    _, heads, _, width = parts[0].shape
    whole = parts[0].new_empty(len(parts), heads, columns, width)
    for row, part in zip(whole[:, None], parts, strict=True):
        pad = columns - part.shape[2]
        row[:, :, :pad] = 0
        row[:, :, pad:] = part
    return whole


class SplitStates(Tensor):
    """Keys or values as [requests, heads × repeats, columns, width], or with those two apart."""

    parts: Sequence[Tensor]  # For each request: [1, heads, its last columns, width].
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, parts: Sequence[Tensor], columns: int) -> "SplitStates":
        _, heads, _, width = parts[0].shape
        return cls._shaped(parts, (len(parts), heads, columns, width))

    @classmethod
    def _shaped(cls, parts: Sequence[Tensor], sizes: tuple[int, ...]) -> "SplitStates":
        states = parts[0].as_strided(sizes, [0] * len(sizes)).as_subclass(cls)
        states.parts, states.sizes = parts, sizes
        return states

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
                return func(*args, **kwargs)
        output = _attention(*args, **kwargs) if func is scaled_dot_product_attention else None
        if output is not None:
            return output
        first = args[0] if args and not kwargs else None
        if isinstance(first, cls) and (sizes := first._repeated(func, args[1:])):  # noqa: SLF001
            return cls._shaped(first.parts, sizes)
        return func(*_real(args), **{name: _real(each) for name, each in kwargs.items()})

    @cached_property
    def whole(self) -> Tensor:
        states = joined(self.parts, self.sizes[-2])[:, :, None]
        if len(self.sizes) == 5:
            return states.expand(self.sizes)
        return states.expand(-1, -1, self.sizes[1] // states.shape[1], -1, -1).flatten(1, 2)

    def _repeated(self, func: Callable[..., Any], args: tuple[Any, ...]) -> tuple[int, ...] | None:
        """The shape after one of the three steps of transformers' `repeat_kv`."""
        requests, heads, *repeats, columns, width = self.sizes
        if not repeats:
            index = args[0] if func is Tensor.__getitem__ else None
            plain = isinstance(index, tuple) and not any(isinstance(i, Tensor) for i in index)
            if plain and index == (_ALL, _ALL, None, _ALL, _ALL):
                return (requests, heads, 1, columns, width) if self._is_unrepeated else None
        elif func is Tensor.expand and repeats == [1] and len(args) == 5:
            if args == (requests, heads, args[2], columns, width) and args[2] > 0:
                return args
        elif func is Tensor.reshape and args == (requests, heads * repeats[0], columns, width):
            return args
        return None

    @property
    def _is_unrepeated(self) -> bool:
        return self.sizes[1] == self.parts[0].shape[1]


def _real(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_real, value))
    return value.whole if isinstance(value, SplitStates) else value


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """SDPA for one request at a time. None if the call needs the real tensors."""
    if not (isinstance(key, SplitStates) and isinstance(value, SplitStates)):
        return None
    if is_causal or dropout_p or query.ndim != 4 or len(key.sizes) != 4:
        return None
    requests, query_heads, tokens, _ = query.shape
    heads, columns, mask = key.parts[0].shape[1], key.sizes[2], attn_mask
    if mask is None and any(part.shape[2] < columns for part in key.parts):
        return None
    # The query heads that share a KV head become further tokens of one head.
    groups = query_heads // heads
    query = query.reshape(requests, heads, groups * tokens, -1)
    if mask is not None:
        by_head = mask.ndim > 2 and mask.shape[-3] > 1
        mask = mask.expand(requests, query_heads if by_head else groups, tokens, columns)
        mask = mask.reshape(requests, -1, groups * tokens, columns)
    outputs = []
    for i, (keys, values) in enumerate(zip(key.parts, value.parts, strict=True)):
        own = None if mask is None else mask[i : i + 1, :, :, columns - keys.shape[2] :]
        if own is not None and own.is_cuda:
            own = own.clone()  # Its kernels need a mask that starts at an aligned address.
        outputs.append(
            scaled_dot_product_attention(query[i : i + 1], keys, values, own, scale=scale)
        )
    output = outputs[0] if requests == 1 else torch.cat(outputs)
    return output.reshape(requests, query_heads, tokens, -1)
