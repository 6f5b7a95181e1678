"""The graph of each `model_type`."""

from collections.abc import Callable

from foredraft.core.errors import UnsupportedError, shown
from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.architectures import bart, gemma, gpt2, llama, phi3, qwen, t5
from foredraft.runtimes.native.graph import EncoderDecoder, Graph

ARCHITECTURES: dict[str, Callable[[Checkpoint], Graph | EncoderDecoder]] = {
    "bart": bart.Bart.describe,
    "gemma": gemma.Gemma.describe,
    "gemma2": gemma.Gemma2.describe,
    "gemma3": gemma.Gemma3.describe,
    "gemma3_text": gemma.Gemma3.describe,
    "gpt2": gpt2.describe,
    "llama": llama.Llama.describe,
    "mistral": llama.Mistral.describe,
    "phi3": phi3.Phi3.describe,
    "qwen2": qwen.Qwen2.describe,
    "qwen3": qwen.Qwen3.describe,
    "t5": t5.describe,
    "whisper": bart.Whisper.describe,
}


def describe(checkpoint: Checkpoint) -> Graph | EncoderDecoder:
    if checkpoint.model_type not in ARCHITECTURES:
        checkpoint.config  # noqa: B018  It refuses what torch could not run either.
        raise UnsupportedError(
            f"{checkpoint.name} has the architecture {shown(checkpoint.model_type)}, which the "
            "native runtime does not know."
        )
    if checkpoint.has_quantization_config:
        raise UnsupportedError(
            f"{checkpoint.name} is already quantized, in a form that the native runtime does not "
            "read."
        )
    if checkpoint.runs_remote_code:
        raise UnsupportedError(f"{checkpoint.name} runs its own Python code.")
    try:
        return ARCHITECTURES[checkpoint.model_type](checkpoint)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise checkpoint.invalid_config(error) from error
