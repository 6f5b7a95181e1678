"""Settings to paste. Each engine gets the best candidate that it supports."""

import json
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath

from foredraft.hub.gguf.checkpoint import GgufCheckpoint
from foredraft.hub.gguf.repository import REFERENCE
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
        gamma = best.overall.gamma
        if not any(GgufCheckpoint.recognizes(name) for name in (model, draft) if name):
            found["transformers"] = _transformers(model, draft, gamma, causal)
            if causal:
                found["vllm"] = shlex.join(_vllm(model, draft, gamma))
        if causal:
            found["llama.cpp"] = shlex.join(_llama_cpp(model, draft, gamma))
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
    command = ["llama-server", *_gguf(model, "-m", "-hf"), "--spec-type"]
    if draft:
        source = _gguf(draft, "-md", "-hfd")
        return [*command, "draft-simple", *source, "--spec-draft-n-max", str(gamma)]
    # It drops a draft that is shorter than the n-gram.
    sizes = {"n": min(_NGRAM, gamma), "m": gamma}
    flags = [part for key, n in sizes.items() for part in (f"--spec-ngram-simple-size-{key}", n)]
    return [*command, "ngram-simple", *map(str, flags)]


def _gguf(name: str, file_flag: str, hub_flag: str) -> list[str]:
    """The user converts or fetches a model that is not a GGUF yet."""
    if not GgufCheckpoint.recognizes(name):
        return [file_flag, f"{PurePosixPath(name).name or 'model'}.gguf"]
    return [hub_flag if REFERENCE.fullmatch(name) else file_flag, name]
