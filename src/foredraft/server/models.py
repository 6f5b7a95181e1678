"""The models on offer. They are loaded before the server starts, and never by a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from foredraft.api.llm import LLM, runner_of
from foredraft.core.errors import shown
from foredraft.hub.tokenizer import Tokenizer
from foredraft.runner import Runner
from foredraft.server.call_format import CallFormat, learned
from foredraft.server.errors import Refusal, invalid

_OPENAI_WHISPER = "whisper-1"  # Many clients can name no other.


@dataclass(frozen=True)
class Served:
    name: str
    llm: LLM
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Options that a request may change.

    @property
    def runner(self) -> Runner:
        return runner_of(self.llm)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.runner.checkpoint.tokenizer

    @property
    def speech(self) -> bool:
        return self.runner.checkpoint.kind == "speech"

    @cached_property
    def call_format(self) -> CallFormat | None:
        return learned(self.tokenizer)


def named(models: Sequence[Served], name: str) -> Served:
    for model in models:
        if name == model.name or (name == _OPENAI_WHISPER and model.speech):
            return model
    names = " or ".join(model.name for model in models)
    message = f"model {shown(name)} is not served here. Ask for {names}."
    raise Refusal(404, message, "model", "model_not_found")


def chosen(models: Sequence[Served], name: str | None, speech: bool) -> Served:
    for model in [named(models, name)] if name else models:
        if model.speech == speech:
            return model
    kind = "speech" if speech else "text"
    fitting = [model.name for model in models if model.speech == speech]
    cure = f"Ask for {fitting[0]}." if fitting else "This server was started without one."
    raise invalid("model", f"This route needs a {kind} model. {cure}")
