"""One description for each `model_type`."""

from collections.abc import Callable

from foredraft.core.errors import ModelError, gist, shown
from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.architectures import gemma, gpt2, llama, phi3, qwen
from foredraft.runtimes.native.graph import Graph

ARCHITECTURES: dict[str, Callable[[Checkpoint], Graph]] = {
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
}


def require_supported(checkpoint: Checkpoint) -> None:
    """Needs no weights, so it can spare a download."""
    if checkpoint.model_type not in ARCHITECTURES:
        raise ModelError(
            f"{checkpoint.name} has the architecture {shown(checkpoint.model_type)}, which "
            f"Foredraft does not run. Pick a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    if checkpoint.is_quantized:
        raise ModelError(
            f"{checkpoint.name} is already quantized. Use the original checkpoint, with weights "
            "set to int8 or int4."
        )


def describe(checkpoint: Checkpoint) -> Graph:
    require_supported(checkpoint)
    try:
        return ARCHITECTURES[checkpoint.model_type](checkpoint)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"The config.json of {checkpoint.name} is not valid: {gist(error)}. "
            "Restore the original."
        ) from error
