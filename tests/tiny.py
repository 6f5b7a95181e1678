"""Tiny random checkpoints, saved as users' are. A token is a byte, so any text can be encoded."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = 256
VOCABULARY = 257
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CONFIGS = {
    "llama": {
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
    },
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 256},
}
_LLAMA = {**CONFIGS["llama"], "pad_token_id": None}
_WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA2 = {**_LLAMA, **_WINDOWED, "head_dim": 16, "query_pre_attn_scalar": 9}
CONFIGS |= {
    "mistral": {**_LLAMA, "sliding_window": 20},
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 16},
    "phi3": _LLAMA,
    "gemma": {**_LLAMA, "head_dim": 16},
    "gemma2": {**_GEMMA2, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA2,
}


def byte_tokenizer(chat=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>")
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def save(folder, kind="llama", *, seed=0, dtype=torch.float32, chat=False, shard="1GB", **changes):
    """Returns the folder. Norms and biases are random too, so that leaving one out shows."""
    common = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END}
    settings = {**common, "initializer_range": 0.2, **CONFIGS[kind], **changes}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    byte_tokenizer(chat).save_pretrained(folder)
    return folder
