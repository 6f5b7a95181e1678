"""Takes encoded prompts through the engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from foredraft.api.admission import Admission
from foredraft.api.generation_config import Defaults
from foredraft.api.launcher import Launcher
from foredraft.api.method import Drafting, Method
from foredraft.api.models import Models
from foredraft.api.orders import Order, grammar_of, make_order
from foredraft.api.prompts import Encoded, Encoder
from foredraft.api.scheduler import Scheduler, Ticket
from foredraft.api.slots import Slots
from foredraft.api.teams import arrange
from foredraft.control.controller import Controller
from foredraft.core.contracts import chain
from foredraft.core.draft import Logits
from foredraft.core.pausing import completed
from foredraft.core.results import Piece, Result
from foredraft.core.scores import on_host
from foredraft.engine.loop import Engine
from foredraft.grammar.constraints import Grammar


@dataclass(frozen=True)
class Sharing:
    """What requests have in common."""

    max_batch: int = 32
    prefix_bytes: int | None = None
    drafts: bool = False


class Runner:
    def __init__(
        self, models: Models, method: Method, defaults: Defaults, sharing: Sharing, encoder: Encoder
    ) -> None:
        """The target has been loaded."""
        self.models, self._method, self.defaults, self._sharing = models, method, defaults, sharing
        self.encoder = encoder
        self.engine = Engine(models.target, Controller())
        self.slots = Slots(models.target, sharing.prefix_bytes)
        self._launcher = Launcher(models, self.engine, self.slots, sharing.drafts)
        admission = Admission(models.target, self.slots)
        self.scheduler = Scheduler(self.engine, self._launcher, admission, sharing.max_batch)
        self._loaded: list[tuple[tuple[Drafting, ...], tuple[Drafting, ...], bool]] = []
        self._load(method)

    def twin(self) -> "Runner":
        """The same weights, with caches and a controller of its own."""
        return Runner(self.models, self._method, self.defaults, self._sharing, self.encoder)

    def order(
        self,
        prompt: Encoded,
        options: Mapping[str, Any],
        choice: int = 0,
        grammar: Grammar | None = None,
    ) -> Order:
        """`choice` numbers several answers to one prompt. They may share a `grammar`, which takes
        the place of the response format's."""
        method = self._method.updated(options)
        order = make_order(
            prompt, options, method, self.defaults, self.encoder, self.models, choice, grammar
        )
        self._load(method)
        return order

    def pieces(self, prompt: Encoded, options: Mapping[str, Any]) -> Iterator[Piece]:
        """Mistakes are found at once, but nothing runs until the pieces are read."""
        return self.scheduler.stream(self.order(prompt, options))

    def finish(self, prompts: Sequence[Encoded], options: Mapping[str, Any]) -> list[Result]:
        results: dict[int, Result] = {}
        tickets: dict[int, Ticket] = {}
        ended: list[tuple[int, Result | Exception]] = []
        grammar = grammar_of(options)

        def listen(index: int, event: list[Piece] | Exception) -> None:
            if outcome := event[-1].result if isinstance(event, list) else event:
                ended.append((index, outcome))

        try:
            while len(results) < len(prompts):
                end = min(len(results) + self.scheduler.max_batch, len(prompts))
                for index in range(len(results) + len(tickets), end):
                    order = self.order(prompts[index], options, grammar=grammar)
                    tickets[index] = self.scheduler.submit(order, partial(listen, index))
                self.scheduler.work_until(lambda: bool(ended))
                while ended:
                    index, outcome = ended.pop()
                    if isinstance(outcome, Exception):
                        raise outcome
                    results[index] = outcome
                    del tickets[index]
        finally:
            for ticket in tickets.values():
                ticket.cancel()
        return [results[index] for index in range(len(prompts))]

    def scores(self, prompt: Encoded) -> Logits:
        """The target's logits after a short prompt."""
        with self.scheduler.between_steps():
            slot = completed(self.slots.take(list(prompt.tokens), prompt.source))
            unseen = prompt.tokens[slot.cache.length :]
            logits = self.engine.model.forward([chain(slot.cache, unseen, 1)])
            slot.cache.commit(range(len(unseen)))
            self.slots.give_back(slot)
        return on_host(logits[0])

    def forget(self) -> None:
        with self.scheduler.between_steps():
            self._launcher.forget()

    def _load(self, method: Method) -> None:
        if (key := (method.draft, method.subdraft, method.lossy)) not in self._loaded:
            with self.scheduler.between_steps():
                arrange(method, self.models)
            self._loaded.append(key)
