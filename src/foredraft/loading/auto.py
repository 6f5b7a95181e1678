"""The draft models that `auto` tries: a small one of the target's family, or its own weights."""

from collections.abc import Callable, Iterator

from foredraft.hub.checkpoint import Checkpoint
from foredraft.loading.runtimes import ModelSpec

# By architecture and vocabulary size, so that fine-tunes and local folders are recognised too:
# the base model, and the one tuned for chat.
_SIBLINGS = {
    ("gpt2", 50257): ("distilbert/distilgpt2", "distilbert/distilgpt2"),
    ("llama", 49152): ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ("llama", 128256): ("meta-llama/Llama-3.2-1B", "meta-llama/Llama-3.2-1B-Instruct"),
    ("qwen2", 151936): ("Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B-Instruct"),
    ("qwen2", 152064): ("Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B-Instruct"),
    ("qwen3", 151936): ("Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-0.6B"),
    ("gemma", 256000): ("google/gemma-2b", "google/gemma-2b-it"),
    ("gemma2", 256000): ("google/gemma-2-2b", "google/gemma-2-2b-it"),
    ("gemma3_text", 262144): ("google/gemma-3-270m", "google/gemma-3-270m-it"),
    ("gemma3_text", 262208): ("google/gemma-3-270m", "google/gemma-3-270m-it"),
    ("t5", 32128): ("google-t5/t5-small", "google-t5/t5-small"),
    ("gated t5", 32128): ("google/flan-t5-small", "google/flan-t5-small"),
    ("whisper", 51864): ("openai/whisper-tiny.en", "openai/whisper-tiny.en"),
    ("whisper", 51865): ("openai/whisper-tiny", "openai/whisper-tiny"),
    ("whisper", 51866): ("openai/whisper-tiny", "openai/whisper-tiny"),
}
# Known ahead, so that one too large to help is never downloaded. An encoder is not counted.
_PARAMETERS = {
    "distilbert/distilgpt2": 82e6,
    "HuggingFaceTB/SmolLM2-135M": 135e6,
    "meta-llama/Llama-3.2-1B": 1.24e9,
    "Qwen/Qwen2.5-0.5B": 0.49e9,
    "Qwen/Qwen3-0.6B-Base": 0.6e9,
    "google/gemma-2b": 2.5e9,
    "google/gemma-2-2b": 2.6e9,
    "google/gemma-3-270m": 0.27e9,
    "google-t5/t5-small": 42e6,
    "google/flan-t5-small": 42e6,
    "openai/whisper-tiny": 30e6,
    "openai/whisper-tiny.en": 30e6,
}
_LARGEST_SHARE = 0.22  # Of the target's bytes, at one byte a parameter.
# A smaller model loses too much at four bits, and its passes are too quick to be worth drafting.
_SELF_DRAFT_BYTES = 1_000_000_000
_TEXT_TO_TEXT_BYTES = 500_000_000  # It does not pay for bart-large-cnn.
_T5_BYTES = 50_000_000
_AUTO_MEMORY_SHARE = 0.35


def candidates(target: ModelSpec, spec_for: Callable[[str], ModelSpec]) -> Iterator[str]:
    """Best first. `auto` takes the first that loads."""
    text_to_text = target.checkpoint.kind == "text-to-text"

    def own() -> Iterator[str]:
        share = 1.0 if target.checkpoint.config.model_type == "t5" else _AUTO_MEMORY_SHARE
        if (
            target.native_loader
            and target.size >= min_self_draft_bytes(target.checkpoint)
            and spec_for("self:int4").bytes <= share * target.size
        ):
            yield "self:int4"

    # These are mostly tuned to one task, which a sibling does not know, and its encoder would have
    # to read the source again.
    yield from own() if text_to_text else ()
    if sibling := sibling_of(target.checkpoint, target.size):
        yield sibling
    yield from () if text_to_text else own()


def min_self_draft_bytes(target: Checkpoint) -> int:
    """The smallest weights for which `self:int4` is faster than plain decoding."""
    if target.config.model_type == "t5":  # Even t5-small gains.
        return _T5_BYTES
    return _TEXT_TO_TEXT_BYTES if target.kind == "text-to-text" else _SELF_DRAFT_BYTES


def sibling_of(target: Checkpoint, weight_bytes: int) -> str | None:
    config = target.config
    family = "gated t5" if config.model_type == "t5" and config.is_gated_act else config.model_type
    if (pair := _SIBLINGS.get((family, config.vocab_size))) is None:
        return None
    base, chat = pair
    if _PARAMETERS[base] > _LARGEST_SHARE * weight_bytes:
        return None
    return chat if target.tokenizer.has_chat_template else base
