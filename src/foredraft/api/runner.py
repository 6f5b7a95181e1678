"""Takes encoded prompts through the engine, and keeps what the next one can reuse."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.api.generation_config import Defaults, Settings
from foredraft.api.models import Models
from foredraft.api.options import Method
from foredraft.api.prompts import Encoded, Encoder
from foredraft.api.teams import Slot, arrange, assemble
from foredraft.control.controller import Controller
from foredraft.core.contracts import chain, rewind
from foredraft.core.draft import Logits
from foredraft.core.results import Piece, Result
from foredraft.core.sampling import Sampler
from foredraft.core.scores import on_host
from foredraft.drafters.source import Scene
from foredraft.engine.loop import Engine
from foredraft.engine.request import Request
from foredraft.engine.tally import Tally
from foredraft.engine.transcript import Transcript
from foredraft.verifiers import RULES

_BATCH = 8  # Prompts of a list that share a pass.


@dataclass(frozen=True)
class Order:
    """A request that has been checked, and has cost nothing yet."""

    prompt: Encoded
    method: Method
    settings: Settings
    prediction: list[int]


class Runner:
    def __init__(self, models: Models, method: Method) -> None:
        self.models, self._method = models, method
        tokenizer = models.checkpoint.tokenizer
        self._defaults = Defaults(models.checkpoint)
        target = models.load_target(method.draft + method.subdraft)
        arrange(method, models)
        self.encoder = Encoder(tokenizer, target, models.checkpoint)
        self.engine = Engine(target, Controller())
        self.idle: Slot | None = None
        self._lock = threading.Lock()

    def pieces(self, prompt: Encoded, options: Mapping[str, Any]) -> Iterator[Piece]:
        """Mistakes are found at once, but nothing runs until the pieces are read."""
        return self._stream(self._order(prompt, options))

    def finish(self, prompts: Sequence[Encoded], options: Mapping[str, Any]) -> list[Result]:
        results: dict[int, Result] = {}
        running: dict[int, tuple[Request, Slot]] = {}
        while len(results) < len(prompts):
            while len(running) < _BATCH and (index := len(results) + len(running)) < len(prompts):
                running[index] = self._start(self._order(prompts[index], options))
            with self._lock:
                self.engine.step([request for request, _ in running.values()])
            for index, (request, slot) in list(running.items()):
                if request.result:
                    results[index], self.idle = request.result, slot
                    del running[index]
        return [results[index] for index in range(len(prompts))]

    def scores(self, prompt: Encoded) -> Logits:
        """The target's logits after a short prompt."""
        with self._lock:
            slot = self._take_slot(prompt)
            unseen = prompt.tokens[slot.cache.length :]
            logits = self.engine.model.forward([chain(slot.cache, unseen, 1)])
            slot.cache.commit(range(len(unseen)))
            self.idle = slot
        return on_host(logits[0])

    def _stream(self, order: Order) -> Iterator[Piece]:
        request, slot = self._start(order)
        sent = 0
        try:
            while request.result is None:
                yield from request.pieces[sent:]
                sent = len(request.pieces)
                with self._lock:
                    self.engine.step([request])
        finally:
            self.idle = slot  # Before the last pieces, since a reader may stop at the result.
        yield from request.pieces[sent:]

    def _order(self, prompt: Encoded, options: Mapping[str, Any]) -> Order:
        method = self._method.updated(options)
        settings = self._defaults.settings(options, prompt, self.engine.model.context)
        prediction = self.encoder.prediction(options.get("prediction", ""))
        with self._lock:
            arrange(method, self.models)
        return Order(prompt, method, settings, prediction)

    def _start(self, order: Order) -> tuple[Request, Slot]:
        prompt, settings, engine = order.prompt, order.settings, self.engine
        tokens, verifier = prompt.tokens, RULES[order.method.verify]
        sampler = Sampler(
            settings.sampling, list(tokens), engine.model.vocabulary, settings.constraints
        )
        with self._lock:
            started = engine.controller.clock()
            slot = self._take_slot(prompt)
            scene = Scene(sampler, verifier.coupled, slot.source)
            drafter = assemble(order.method, order.prediction, scene, slot, self.models, engine)
        decode = self.models.checkpoint.tokenizer.decode
        request = Request(
            sampler,
            slot.cache,
            drafter,
            verifier,
            Transcript(decode, settings.stop, tokens[-8:] if prompt.continued else []),
            Tally(prompt.size, slot.cache.length, started),
            self._defaults.end_tokens,
            settings.max_length,
            settings.forced_end,
        )
        return request, slot

    def _take_slot(self, prompt: Encoded) -> Slot:
        slot, self.idle = self.idle, None
        if slot is None or not slot.reads(prompt.source):
            del slot  # Its memory can serve the new one.
            slot = Slot(self.engine.model.open(prompt.source), prompt.source)
        slot.begin(prompt.tokens)
        rewind(slot.cache, prompt.tokens)
        return slot
