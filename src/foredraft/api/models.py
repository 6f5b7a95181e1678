"""Loads the target, and the models that draft for it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from foredraft.api.pairs import Adapter, adapter_for
from foredraft.api.runtimes import Plan, Runtimes, Setup
from foredraft.api.siblings import candidates
from foredraft.core.contracts import Model, Source
from foredraft.core.errors import ForedraftError, InputError, ModelError, shown
from foredraft.core.machine import in_units, require_memory
from foredraft.drafters import FREE_DRAFTERS
from foredraft.hub.checkpoint import Checkpoint
from foredraft.hub.loaded import LoadedCheckpoint, Module

SELF_DRAFTS = {"self:int4": "int4", "self:int8": "int8"}
_KEYWORDS = ("auto", "none", *FREE_DRAFTERS, *SELF_DRAFTS)

_HEADROOM = 200_000_000  # Bytes for scratch and the start of the caches.

log = logging.getLogger("foredraft")


class Models:
    def __init__(
        self,
        checkpoint: Checkpoint,
        runtimes: Runtimes,
        setup: Setup,
        draft_setup: Setup,
        progress: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.drafts: dict[str, Model] = {}
        self._runtimes, self._setup, self._draft_setup = runtimes, setup, draft_setup
        self._progress, self._trusting = progress, trust_remote_code
        self._plans: dict[str, Plan] = {}
        self._adapters: dict[str, Adapter] = {}
        self._given: dict[str, Module] = {}  # Loaded drafts, by the names made for them.
        self._auto: tuple[str, ...] | None = None

    @cached_property
    def _plan(self) -> Plan:
        return self._runtimes.plan(self.checkpoint, self._setup)

    def load_target(self, drafters: Sequence[str | Module] = ()) -> Model:
        """Refuses before reading any weights if the named drafters cannot be had as well."""
        if self._plan.bytes:
            cure = "Free some memory, set weights to int8 or int4, or pick a smaller model."
            require_memory(self._plan.bytes + _HEADROOM, self.checkpoint.name, cure)
        if names := [self._name(drafter) for drafter in drafters if is_model(drafter)]:
            require_memory(
                self._plan.bytes + sum(self._plan_for(name).bytes for name in names) + _HEADROOM,
                f"{self.checkpoint.name} with {', '.join(names)}",
                "Free some memory, or let draft be auto.",
            )
        self._target = self._load(self._plan, self.checkpoint.name)
        return self._target

    def resolve(self, drafters: Sequence[str | Module]) -> tuple[str, ...]:
        """The drafters that the names stand for, with their models loaded."""
        resolved: list[str] = []
        if self._target.shape == "plain":  # Its runtime has said why.
            return ()
        for name in map(self._name, drafters):
            if name == "auto":
                if self._auto is None:
                    self._auto = (*FREE_DRAFTERS, *self._choose_models())
                resolved += self._auto
            elif name != "none":
                resolved.append(name)
                if is_model(name):
                    self._load_draft(name)
        return tuple(dict.fromkeys(resolved))

    def borrows(self, name: str) -> bool:
        """Whether a draft reads the target's cache, and so needs none of its own."""
        return name in SELF_DRAFTS and self._plan.native_plan is not None

    def can_read(self, name: str, source: Source | None) -> bool:
        """Whether a draft's encoder has room for the source."""
        if source is None or name not in self._plans:
            return True
        return len(source.tokens) <= self._plans[name].checkpoint.source_limit

    def _name(self, drafter: str | Module) -> str:
        if isinstance(drafter, str):
            return drafter
        if name := next((name for name, known in self._given.items() if known is drafter), None):
            return name
        name = f"{LoadedCheckpoint(drafter).name} (loaded)"
        name += f" {len(self._given) + 1}" if name in self._given else ""
        self._given[name] = drafter
        return name

    def _choose_models(self) -> tuple[str, ...]:
        for name in candidates(self._plan, self._plan_for):
            try:
                self._load_draft(name)
            except ForedraftError as error:
                log.warning("Going on without the draft %s. %s", name, error)
                continue
            plan = self._plans[name]
            log.info("Drafting with %s, which adds %s.", name, in_units(plan.bytes or plan.size))
            return (name,)
        return ()

    def _load_draft(self, name: str) -> None:
        if name not in self.drafts:
            plan = self._plan_for(name)
            cure = "Free some memory, or draft with lookup and recycle."
            require_memory(plan.bytes + _HEADROOM, f"The draft {name}", cure)
            model = self._load(plan, name)
            if model.shape == "plain":
                raise ModelError(
                    f"{name} cannot draft, since its state cannot be rolled back after a wrong "
                    "guess. Pick a draft that has only attention layers."
                )
            adapt = self._adapters.get(name)
            self.drafts[name] = adapt(model, self._target.vocabulary) if adapt else model

    def _plan_for(self, name: str) -> Plan:
        if name not in self._plans:
            if name in SELF_DRAFTS:
                self._plans[name] = self._self_plan(name)
            else:
                draft = self._draft_checkpoint(name)
                self._adapters[name] = adapter_for(draft, self.checkpoint)
                self._plans[name] = self._runtimes.plan(draft, self._placed(draft), self._plan)
        return self._plans[name]

    def _self_plan(self, name: str) -> Plan:
        try:
            return self._runtimes.plan(
                self.checkpoint, Setup("native", SELF_DRAFTS[name]), self._plan
            )
        except ForedraftError as error:
            raise InputError(
                f"{name} is a copy of the target on the native runtime, which cannot run this one. "
                "Draft with a smaller model, or let draft be auto."
            ) from error

    def _placed(self, draft: Checkpoint) -> Setup:
        """Beside the target, unless the user has placed it."""
        setup = replace(self._draft_setup, weights="int8")
        if draft.module is not None or setup.device is not None or setup.runtime == "native":
            return setup
        return replace(setup, device=self._plan.device)

    def _draft_checkpoint(self, name: str) -> Checkpoint:
        if name in self._given:
            return LoadedCheckpoint(self._given[name])
        with _suggesting_keywords(name):
            return Checkpoint(name, self._progress, self._trusting)

    def _load(self, plan: Plan, title: str) -> Model:
        console = Console(stderr=True)
        with Progress(
            TextColumn("Loading {task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            console=console,
            transient=True,
            disable=not (self._progress and console.is_terminal),
        ) as bar:
            task = bar.add_task(title, total=plan.bytes or plan.size)
            return plan.load(lambda size: bar.advance(task, size))


def is_model(drafter: str | Module) -> bool:
    return drafter not in ("auto", "none", *FREE_DRAFTERS)


@contextmanager
def _suggesting_keywords(name: str) -> Iterator[None]:
    """A bare word that names no model was probably meant as one of the built-in drafters."""
    try:
        yield
    except ModelError as error:
        if "/" in name or (name and Path(name).exists()):
            raise
        raise InputError(
            f"There is no drafter called {shown(name)}. Use one of {', '.join(_KEYWORDS)}, or a "
            "model's Hub id or folder."
        ) from error
