"""Loads a checkpoint both ways, and runs a text through it."""

from functools import cache

import numpy as np
import torch
import transformers

from foredraft import _native
from foredraft.core.contracts import chain
from foredraft.hub.registry import open_checkpoint
from foredraft.runtimes.native.loader import NativeLoader


def text(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def load(name, weights="stored", threads=2, kv_cache="auto"):
    runtime = _native.Runtime(_native.available_kernels()[0], threads)
    return NativeLoader(open_checkpoint(str(name)), weights, kv_cache=kv_cache).load(runtime)


loaded = cache(load)


def prefill(model, tokens):
    return model.forward([chain(model.open(), tokens, len(tokens))])


def reference(folder, tokens):
    """The logits of transformers in float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def divergence(logits, other):
    """The mean KL divergence of the second distribution from the first, in nats."""
    p, q = (torch.tensor(each).double().log_softmax(-1) for each in (logits, other))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def same_bits(a, b):
    return np.array_equal(a.view(np.uint32), b.view(np.uint32)) and np.isfinite(a).all()
