"""Tiny random transformers modules, of more families than the native runtime knows."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from foredraft.core.contracts import EncoderInput, chain
from foredraft.hub.loaded import LoadedCheckpoint
from foredraft.runtimes.torch.loader import Placement, TorchLoader

PAD, END, WINDOW = 0, 2, 7
SPECTROGRAM = 8, 20  # Bands and frames.

# Each family takes those of these that its config has.
_SIZES = {
    **dict.fromkeys(("vocab_size", "decoder_vocab_size"), 64),
    **dict.fromkeys(("hidden_size", "d_model", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "moe_intermediate_size"), 40),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 40),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "num_key_value_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_attention_heads", "num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv"), 8),
    **dict.fromkeys(("sliding_window", "window_size"), WINDOW),
    **dict.fromkeys(("initializer_range", "init_std"), 0.3),
    **dict.fromkeys(("max_position_embeddings", "max_target_positions"), 128),
    "decoder_layers": 3,
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": END,
}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_VARIANTS = {
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": {"attn_logit_softcapping": 0.5},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "falcon": {"alibi": True},
    "llama4_text": {"attention_chunk_size": 8, "intermediate_size_mlp": 40},
    "lfm2": {"full_attn_idxs": [1]},
    "phi3+longrope": {
        "rope_parameters": _LONG_ROPE,
        "original_max_position_embeddings": 16,
        "sliding_window": None,
    },
    "t5": {"decoder_start_token_id": PAD, "initializer_factor": 2.0, "num_decoder_layers": 2},
    "switch_transformers": {"decoder_start_token_id": PAD, "num_decoder_layers": 3},
    "bart": {"decoder_start_token_id": 1},
    "whisper": {
        "num_mel_bins": SPECTROGRAM[0],
        "max_source_positions": SPECTROGRAM[1] // 2,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    },
}


def build(kind="llama", seed=0, **changes):
    family = kind.partition("+")[0]
    known = transformers.AutoConfig.for_model(family)
    sizes = {
        name: size
        for name, size in _SIZES.items()
        if hasattr(known, name) and not isinstance(getattr(type(known), name, None), property)
    }
    config = transformers.AutoConfig.for_model(family, **sizes | _VARIANTS.get(kind, {}) | changes)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    auto = "AutoModelForSpeechSeq2Seq" if kind == "whisper" else auto
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return getattr(transformers, auto).from_config(config).eval()


shared = cache(build)  # For tests that change nothing.


def wrap(module):
    """A source's samples are taken for its spectrogram."""
    checkpoint = LoadedCheckpoint(module)
    checkpoint.features = lambda source: source.samples
    return TorchLoader(checkpoint, Placement()).load()


@cache
def shared_model(kind="llama"):
    """The model of `shared(kind)`, probed once."""
    return wrap(shared(kind))


def device_for(kind):
    """The CPU, or for "gpu" whichever accelerator there is."""
    if kind == "cpu":
        return kind
    if (device := torch.accelerator.current_accelerator(check_available=True)) is None:
        pytest.skip("There is no GPU.")
    return device.type


def text(length, seed=0):
    return np.random.default_rng(seed).integers(3, 64, size=length).tolist()


def spectrogram(seed=0):
    return np.random.default_rng(seed).standard_normal(SPECTROGRAM, np.float32)


def source_for(kind, seed=0):
    return (
        EncoderInput(samples=spectrogram(seed))
        if kind == "whisper"
        else EncoderInput(text(4 + seed, seed))
    )


def opened(model, tokens, source=None):
    cache = model.open(source)
    model.forward([chain(cache, tokens, 0)])
    cache.commit(range(len(tokens)))
    return cache


def reference(module, tokens, source=None):
    """The logits after each token, from one pass without a cache."""
    ids = torch.tensor([tokens], device=module.device)
    with torch.no_grad():
        if not module.config.is_encoder_decoder:
            return module(ids, use_cache=False).logits[0].cpu().numpy()
        read = torch.as_tensor(source.tokens if source.samples is None else source.samples)
        return module(read[None], decoder_input_ids=ids, use_cache=False).logits[0].numpy()


def passes_of(module):
    """Counts the module's passes from now on."""
    counter = SimpleNamespace(count=0)

    def note(*_):
        counter.count += 1

    counter.stop = module.register_forward_hook(note).remove
    return counter


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, atol=1e-3 * np.std(expected), rtol=0)
