"""Turns an order into a job for the engine, and takes back what the job has used."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from foredraft.api.models import Models
from foredraft.api.orders import Order
from foredraft.api.slots import Slot, Slots
from foredraft.api.teams import assemble, gather
from foredraft.core.contracts import Job
from foredraft.core.pausing import Sliced
from foredraft.core.sampling import Sampler
from foredraft.drafters.beams import BeamDrafter
from foredraft.drafters.forced import Forced
from foredraft.drafters.lookup import History, Prediction
from foredraft.drafters.model import Team
from foredraft.drafters.recycle import Recycle
from foredraft.drafters.source import FreeSource, Scene
from foredraft.drafters.tree import TreeDrafter
from foredraft.engine.answer import Answer
from foredraft.engine.beams import BeamSearch
from foredraft.engine.loop import Aside, Engine
from foredraft.engine.request import Request
from foredraft.engine.tally import Tally
from foredraft.engine.transcript import Transcript


@dataclass(frozen=True, eq=False)
class Task:
    order: Order
    job: Job
    answer: Answer
    slot: Slot
    aside: Aside | None = None


class Launcher:
    def __init__(self, models: Models, engine: Engine, slots: Slots, share_drafts: bool) -> None:
        self._models, self._engine, self._slots = models, engine, slots
        self._sharing = share_drafts
        self.forget()

    def forget(self) -> None:
        self._slots.idle = []
        self._recycle, self._history = Recycle(), History()

    def start(self, order: Order, busy: Sequence[Task]) -> Sliced[Task]:
        """Only an encoder takes more than one slice."""
        prompt, settings, engine = order.prompt, order.settings, self._engine
        started, text = engine.controller.clock(), list(prompt.tokens)
        taking = self._slots.take(text, prompt.source, [task.slot for task in busy])
        del busy  # Those may end meanwhile, and their caches must then be freed.
        slot = yield from taking
        if self._sharing:
            slot.free[Recycle.name] = self._recycle
        verifier, decode = order.method.verifier(), self._models.checkpoint.tokenizer.decode
        sampler = Sampler(settings.sampling, text, engine.model.vocabulary, settings.constraints)
        grammar = order.grammar
        if grammar and not (verifier.coupled and verifier.exact):
            grammar.for_drafts.patient = order.method.lossy or bool(order.method.fixed_gamma)
        drafts_sampler = sampler.swapping(grammar, grammar.for_drafts) if grammar else sampler
        scene = Scene(drafts_sampler, verifier.coupled, slot.source, order.end_tokens)
        answer = Answer(
            text,
            Transcript(
                decode, settings.stop, text[-8:] if prompt.continued else [], order.stop_guard
            ),
            Tally(
                prompt.size,
                slot.cache.length,
                started,
                lambda: engine.pass_seconds,
                order.prediction,
            ),
            order.end_tokens,
            settings.max_length,
            settings.forced_end,
            order.alternatives,
        )
        if settings.beaming.beams > 1:
            return Task(order, self._search(order, sampler, scene, slot, answer), answer, slot)

        extras: list[FreeSource] = [Forced(grammar.for_drafts)] if grammar else []
        extras += [self._history.source(len(text))] if self._sharing else []
        drafter = assemble(
            order.method, order.prediction, scene, slot, self._models, engine, extras
        )
        answer.exact = verifier.exact or drafter is None
        request = Request(sampler, slot.cache, drafter, verifier, answer)
        if not isinstance(drafter, TreeDrafter):
            return Task(order, request, answer, slot)
        request.prepare_drafter = drafter.prepare
        aside = drafter.work_ahead if self._models.overlap else None
        return Task(order, request, answer, slot, aside)

    def release(self, task: Task) -> None:
        if task.order.grammar:
            task.order.grammar.close()
        self._slots.give_back(task.slot)
        if self._sharing and task.answer.result:
            self._history.add(task.answer.result.token_ids)

    def _search(
        self, order: Order, sampler: Sampler, scene: Scene, slot: Slot, answer: Answer
    ) -> BeamSearch:
        method, engine, drafter = order.method, self._engine, None
        if engine.model.shape != "tree":
            reopen = partial(engine.model.open, slot.source)
            return BeamSearch(sampler, slot.cache, None, answer, order.settings.beaming, reopen)
        if method.gamma != 0:
            team = gather(method, scene, slot, self._models, engine)
            expected = [Prediction(order.prediction, len(scene.text))] if order.prediction else []
            team = Team([*team.free, *expected], team.models)
            if team.free or team.models:
                drafter = BeamDrafter(team, scene, engine.controller, method.fixed_gamma)
        return BeamSearch(sampler, slot.cache, drafter, answer, order.settings.beaming)
