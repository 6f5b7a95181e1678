"""A pass reads each request's KV cache where it lies."""

import pytest
import torch
from runtimes.torch.modules import build, device_for, opened, text, wrap
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations.sdpa_attention import repeat_kv

from foredraft.core.contracts import Segment, chain
from foredraft.runtimes.torch.attention import SplitStates, joined

WIDTH = 64  # Of a head: wide, so that the KV cache dwarfs the masks.


class WrittenBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        inputs = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        read = {each.untyped_storage().data_ptr() for each in inputs}
        for each in outputs:
            if func._schema.is_mutable or each.untyped_storage().data_ptr() not in read:
                self.total += each.nbytes
        return result


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def device(request):
    return device_for(request.param)


@pytest.fixture(scope="module")
def model(device):
    return wrap(build(head_dim=WIDTH, max_position_embeddings=512).to(device))


PASSES = {
    "a token each": lambda caches: [chain(cache, [5], 1) for cache in caches],
    "chains": lambda caches: [chain(cache, text(1 + i), 1) for i, cache in enumerate(caches)],
    "trees": lambda caches: [Segment(cache, [5, 6, 7], [-1, 0, 0], 3) for cache in caches],
    "one tree": lambda caches: [Segment(caches[0], [5, 6, 7], [-1, 0, 0], 3)],
}


@pytest.mark.parametrize("segments", PASSES.values(), ids=PASSES)
def test_a_pass_copies_no_kv_cache(model, segments):
    def written(length):
        run = segments([opened(model, text(length + 3 * i)) for i in range(3)])
        with WrittenBytes() as counter:
            model.forward(run)
        return counter.total / len(run)

    layers = heads = 2
    further_kv = 200 * layers * heads * 2 * WIDTH * 4
    assert written(220) - written(20) < further_kv / 4


def states(device, seed):
    generator = torch.Generator().manual_seed(seed)
    parts = [torch.randn(1, 2, length, 8, generator=generator).to(device) for length in (7, 4)]
    return SplitStates.of(parts, 7), joined(parts, 7)


@pytest.mark.parametrize("mask_heads", [1, 6])
def test_attention_equals_that_of_the_padded_batch(device, mask_heads):
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(2, 6, 3, 8, generator=generator).to(device)
    mask = torch.randn(2, mask_heads, 3, 7, generator=generator).to(device)
    mask[1, :, :, :3] = -torch.inf
    split, padded = (
        attention(query, repeat_kv(keys, 3), repeat_kv(values, 3), attn_mask=mask, scale=0.2)
        for keys, values in zip(states(device, 1), states(device, 2), strict=True)
    )
    torch.testing.assert_close(split, padded, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.transpose(2, 3),
        lambda x: torch.cat([x, x], dim=1),
        lambda x: torch.add(torch.ones_like(x), other=x),
        lambda x: x[:, :, None, :, :].expand(2, 2, 3, 7, 8) * 2,
        lambda x: repeat_kv(repeat_kv(x, 2), 3)[:, 1:],
        lambda x: attention(torch.ones_like(x), x, x, is_causal=True),
    ],
)
def test_any_other_operation_gets_the_padded_batch(operation):
    split, padded = map(operation, states("cpu", 0))
    assert type(split) is torch.Tensor
    assert torch.equal(split, padded)
