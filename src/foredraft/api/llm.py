"""The front door."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack, overload

from foredraft import _native
from foredraft.api.models import Models
from foredraft.api.options import (
    Defaults,
    Gamma,
    Method,
    Name,
    Names,
    RequestOptions,
    checked,
    number,
)
from foredraft.api.prompts import Encoded, Encoder, Prompt
from foredraft.api.teams import Slot, arrange, assemble, require_sound
from foredraft.control.controller import Controller
from foredraft.core.contracts import rewind
from foredraft.core.defaults import DEFAULT_MODEL
from foredraft.core.errors import InputError, require_one_of, shown
from foredraft.core.machine import usable_cores
from foredraft.core.results import Piece, Result
from foredraft.core.sampling import Sampler
from foredraft.drafters.source import Scene
from foredraft.engine.loop import Engine
from foredraft.engine.request import Request
from foredraft.engine.tally import Tally
from foredraft.engine.transcript import Transcript
from foredraft.hub.tokenizer import Message
from foredraft.runtimes.native.loader import WEIGHT_FORMATS
from foredraft.verifiers import RULES

_BATCH = 8  # Prompts of a list that share a pass.


class LLM:
    """A model, by Hub id or folder, and the drafters that speed it up. See docs/reference.md."""

    def __init__(
        self,
        model: Name = DEFAULT_MODEL,
        *,
        draft: Names = "auto",
        subdraft: Names = (),
        gamma: Gamma = "auto",
        verify: str = "match",
        weights: str = "stored",
        runtime: str = "auto",
        threads: int | None = None,
        progress: bool = False,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a Hub id or a folder, not {shown(model)}.")
        method = {"draft": draft, "subdraft": subdraft, "gamma": gamma, "verify": verify}
        self._method = Method().updated(checked(method))
        require_sound(self._method)
        require_one_of("weights", weights, WEIGHT_FORMATS)
        require_one_of("runtime", runtime, ("auto", "native"))
        available = _native.available_kernels()
        kernels = os.environ.get("FOREDRAFT_KERNELS") or available[0]
        require_one_of("On this CPU, FOREDRAFT_KERNELS", kernels, available)
        threads = usable_cores() if threads is None else number("threads", threads)

        self._models = Models(
            os.fspath(model), weights, _native.Runtime(kernels, threads), progress
        )
        checkpoint = self._models.checkpoint
        self._defaults = Defaults(
            checkpoint.name, checkpoint.generation_config, checkpoint.config.eos_token_id
        )
        target = self._models.load_target(self._method.draft + self._method.subdraft)
        arrange(self._method, self._models)
        self._encoder = Encoder(self._models.tokenizer, target)
        self._engine = Engine(target, Controller())
        self._idle: Slot | None = None
        self._lock = threading.Lock()

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, raw: bool = False, **options: Unpack[RequestOptions]
    ) -> Result: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, raw: bool = False, **options: Unpack[RequestOptions]
    ) -> list[Result]: ...

    def generate(
        self, prompt: Any, *, raw: bool = False, **options: Unpack[RequestOptions]
    ) -> Result | list[Result]:
        """Answer a prompt, which is a string or token ids, or each prompt of a list."""
        given = checked(options)
        several = isinstance(prompt, list | tuple) and all(
            isinstance(each, str | list | tuple) for each in prompt[:1]
        )
        if several and not prompt:
            raise InputError("The list of prompts is empty. Give at least one.")
        prompts = [self._encoder.prompt(each, raw) for each in (prompt if several else [prompt])]
        results = self._finish(prompts, given)
        return results if several else results[0]

    def chat(self, messages: Sequence[Message], **options: Unpack[RequestOptions]) -> Result:
        """Write the next turn of a conversation."""
        given = checked(options)
        return self._finish([self._encoder.conversation(messages)], given)[0]

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        *,
        raw: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Iterator[Piece]:
        """Answer a prompt or a conversation, a token at a time. The last piece has the result."""
        given = checked(options)
        either: Any = prompt
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            encoded = self._encoder.conversation(either)
        else:
            encoded = self._encoder.prompt(either, raw)
        return self._pieces(*self._start(encoded, given))

    def reset(self) -> None:
        """Forget the last text, and free its caches."""
        self._idle = None

    def _pieces(self, request: Request, slot: Slot) -> Iterator[Piece]:
        sent = 0
        try:
            while request.result is None:
                yield from request.pieces[sent:]
                sent = len(request.pieces)
                with self._lock:
                    self._engine.step([request])
        finally:
            self._idle = slot  # Before the last pieces, since a reader may stop at the result.
        yield from request.pieces[sent:]

    def _finish(self, prompts: list[Encoded], options: dict[str, Any]) -> list[Result]:
        results: dict[int, Result] = {}
        running: dict[int, tuple[Request, Slot]] = {}
        while len(results) < len(prompts):
            while len(running) < _BATCH and (index := len(results) + len(running)) < len(prompts):
                running[index] = self._start(prompts[index], options)
            with self._lock:
                self._engine.step([request for request, _ in running.values()])
            for index, (request, slot) in list(running.items()):
                if request.result:
                    results[index], self._idle = request.result, slot
                    del running[index]
        return [results[index] for index in range(len(prompts))]

    def _start(self, prompt: Encoded, options: dict[str, Any]) -> tuple[Request, Slot]:
        method, settings = self._method.updated(options), self._defaults.settings(options)
        prediction = self._encoder.prediction(options.get("prediction", ""))
        model, tokens, verifier = self._engine.model, prompt.tokens, RULES[method.verify]
        sampler = Sampler(settings.sampling, list(tokens), model.vocabulary)
        with self._lock:
            slot, self._idle = self._idle or Slot(model.open()), None
            slot.begin(tokens)
            rewind(slot.cache, tokens)
            scene = Scene(sampler, verifier.coupled)
            drafter = assemble(method, prediction, scene, slot, self._models, self._engine)
        context = tokens[-8:] if prompt.continued else []
        request = Request(
            sampler,
            slot.cache,
            drafter,
            verifier,
            Transcript(self._models.tokenizer.decode, settings.stop, context),
            Tally(len(tokens), slot.cache.length, self._engine.controller.clock()),
            self._defaults.end_tokens,
            max_length=min(len(tokens) + (settings.max_tokens or model.context), model.context),
        )
        return request, slot
