"""Turns an order into a job for the engine, and takes back what the job has used."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from foredraft.api.models import Models
from foredraft.api.orders import Order
from foredraft.api.slots import Slot, Slots
from foredraft.api.teams import assemble, gather
from foredraft.core.contracts import PREFILL_ROWS, Job, shared_prefix
from foredraft.core.machine import free_memory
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

_WORTH_WAITING = 16  # Tokens that a prompt shares with one that is still being read.


@dataclass(frozen=True, eq=False)
class Task:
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

    def has_room(self, order: Order, running: Sequence[Task]) -> bool:
        """Whether an order should start now, beside others."""
        reading = [task.slot for task in running if not task.job.decoding]
        if sum(slot.prompt_length - slot.cache.length for slot in reading) >= PREFILL_ROWS:
            return False
        for slot in reading if self._slots.reusing else ():
            soon = shared_prefix(slot.text, order.prompt.tokens) - slot.cache.length
            if soon >= _WORTH_WAITING and slot.reads(order.prompt.source):
                return False
        return sum(task.slot.bytes for task in running) < free_memory()  # They may yet double.

    def start(self, order: Order, busy: Sequence[Task]) -> Task:
        prompt, settings, engine = order.prompt, order.settings, self._engine
        started, text = engine.controller.clock(), list(prompt.tokens)
        slot = self._slots.take(text, prompt.source, [task.slot for task in busy])
        if self._sharing:
            slot.free[Recycle.name] = self._recycle
        verifier, decode = order.method.verifier(), self._models.checkpoint.tokenizer.decode
        sampler = Sampler(settings.sampling, text, engine.model.vocabulary, settings.constraints)
        scene = Scene(sampler, verifier.coupled, slot.source, order.end_tokens)
        answer = Answer(
            text,
            Transcript(decode, settings.stop, text[-8:] if prompt.continued else []),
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
            return Task(self._search(order, scene, slot, answer), answer, slot)

        extras: list[FreeSource] = [Forced(order.grammar)] if order.grammar else []
        extras += [self._history.source(len(text))] if self._sharing else []
        drafter = assemble(
            order.method, order.prediction, scene, slot, self._models, engine, extras
        )
        answer.exact = verifier.exact or drafter is None
        request = Request(sampler, slot.cache, drafter, verifier, answer)
        if self._models.overlap and isinstance(drafter, TreeDrafter):
            return Task(request, answer, slot, drafter.work_ahead)
        return Task(request, answer, slot)

    def release(self, task: Task) -> None:
        self._slots.give_back(task.slot)
        if self._sharing and task.answer.result:
            self._history.add(task.answer.result.token_ids)

    def _search(self, order: Order, scene: Scene, slot: Slot, answer: Answer) -> BeamSearch:
        method, engine, drafter = order.method, self._engine, None
        if engine.model.shape != "tree":
            reopen = partial(engine.model.open, slot.source)
            return BeamSearch(
                scene.sampler, slot.cache, None, answer, order.settings.beaming, reopen
            )
        if method.gamma != 0:
            team = gather(method, scene, slot, self._models, engine)
            expected = [Prediction(order.prediction, len(scene.text))] if order.prediction else []
            team = Team([*team.free, *expected], team.models)
            if team.free or team.models:
                drafter = BeamDrafter(team, scene, engine.controller, method.fixed_gamma)
        return BeamSearch(scene.sampler, slot.cache, drafter, answer, order.settings.beaming)
