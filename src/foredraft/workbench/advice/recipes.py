"""Settings to paste. Each engine gets the best candidate that it supports."""

import json
import shlex
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from foredraft.workbench.advice.survey import Rating

_NGRAM = 3


def recipes(
    model: str, causal: bool, flags: Sequence[str], ratings: Sequence[Rating]
) -> dict[str, str]:
    """`flags` are those of the measurement that affect speed."""
    helping = [rating for rating in ratings if rating.helps]
    if not helping:
        return {}
    command = ["foredraft", "generate", "--model", model, *flags, *speculation(helping[0])]
    found = {"foredraft": shlex.join(command)}
    portable = (r for r in helping if r.candidate.draft == "lookup" or r.candidate.same_vocabulary)
    if best := next(portable, None):
        draft = None if best.candidate.draft == "lookup" else best.candidate.draft
        found["transformers"] = _transformers(model, draft, best.overall.gamma, causal)
        for engine, command_for in _SERVERS.items() if causal else ():
            found[engine] = shlex.join(command_for(model, draft, best.overall.gamma))
    return found


def speculation(rating: Rating) -> list[str]:
    return ["--draft", rating.candidate.draft, "--gamma", str(rating.overall.gamma)]


def _transformers(model: str, draft: str | None, gamma: int, causal: bool) -> str:
    loader = "AutoModelForCausalLM" if causal else "AutoModelForSeq2SeqLM"
    lines = [f"from transformers import {loader}", f"model = {loader}.from_pretrained({model!r})"]
    if draft is None:
        lines.append(f"output = model.generate(**inputs, prompt_lookup_num_tokens={gamma})")
    else:
        lines += [
            f"draft = {loader}.from_pretrained({draft!r})",
            f"draft.generation_config.num_assistant_tokens = {gamma}",
            "draft.generation_config.assistant_confidence_threshold = 0.0",
            "output = model.generate(**inputs, assistant_model=draft)",
        ]
    return "\n".join(lines)


def _vllm(model: str, draft: str | None, gamma: int) -> list[str]:
    ngram = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": _NGRAM}
    config = {"method": "draft_model", "model": draft} if draft else ngram
    written = json.dumps({**config, "num_speculative_tokens": gamma})
    return ["vllm", "serve", model, "--speculative-config", written]


def _llama_cpp(model: str, draft: str | None, gamma: int) -> list[str]:
    """It reads GGUF files, which the user converts or fetches."""
    command = ["llama-server", "-m", _gguf(model), "--spec-type"]
    if draft:
        return [*command, "draft-simple", "-md", _gguf(draft), "--spec-draft-n-max", str(gamma)]
    # It drops a draft that is shorter than the n-gram.
    sizes = {"n": min(_NGRAM, gamma), "m": gamma}
    flags = [part for key, n in sizes.items() for part in (f"--spec-ngram-simple-size-{key}", n)]
    return [*command, "ngram-simple", *map(str, flags)]


def _gguf(name: str) -> str:
    return f"{PurePosixPath(name).name or 'model'}.gguf"


_SERVERS: dict[str, Callable[[str, str | None, int], list[str]]] = {
    "vllm": _vllm,
    "llama.cpp": _llama_cpp,
}
