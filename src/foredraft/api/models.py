"""Loads the target, and the models that draft for it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from foredraft import _native
from foredraft.api.siblings import sibling_of
from foredraft.core.contracts import Model
from foredraft.core.errors import ForedraftError, InputError, ModelError, shown
from foredraft.core.machine import in_units, require_memory
from foredraft.drafters import FREE_DRAFTERS
from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.architectures import require_supported
from foredraft.runtimes.native.loader import Plan

SELF_DRAFTS = {"self:int4": "int4", "self:int8": "int8"}
_KEYWORDS = ("auto", "none", *FREE_DRAFTERS, *SELF_DRAFTS)

_HEADROOM = 200_000_000  # Bytes for scratch and the start of the caches.
# A smaller model loses too much at four bits, and its passes are too quick to be worth drafting.
_SELF_DRAFT_BYTES = 1_000_000_000
_AUTO_MEMORY_SHARE = 0.35

# Run through a model as it is quantized. It mixes prose, figures and code so that the inputs which
# are large in any of them show.
_SAMPLE = (
    "The ferry left at 6:45, twenty minutes late, and Mara asked: why do tides differ so much from "
    "one coast to the next? Explain it simply, then check this code.\n\n"
    "def height(t, a=1.8):\n    return a * cos(2 * pi * t / 12.42)  # metres\n\n"
    "Water piles up where a bay narrows, so 3 + 9 = 12 metres is possible. "
    "Das Meer ist heute ruhig."
)

log = logging.getLogger("foredraft")


class Models:
    def __init__(self, name: str, weights: str, runtime: _native.Runtime, progress: bool) -> None:
        self._runtime, self._progress = runtime, progress
        self.checkpoint = Checkpoint(name, progress)
        require_supported(self.checkpoint)
        self.tokenizer = self.checkpoint.tokenizer
        self._plan = Plan(self.checkpoint, weights)
        self._plans: dict[str, Plan] = {}
        self._auto: tuple[str, ...] | None = None
        self.drafts: dict[str, Model] = {}

    def load_target(self, drafters: tuple[str, ...]) -> Model:
        """Refuses before reading any weights if the named drafters cannot be had as well."""
        cure = "Free some memory, set weights to int8 or int4, or pick a smaller model."
        require_memory(self._plan.bytes + _HEADROOM, self.checkpoint.name, cure)
        if plans := [self._plan_for(name) for name in drafters if is_model(name)]:
            require_memory(
                self._plan.bytes + sum(plan.bytes for plan in plans) + _HEADROOM,
                f"{self.checkpoint.name} with {', '.join(filter(is_model, drafters))}",
                "Free some memory, or let draft be auto.",
            )
        return self._load(self._plan, self.checkpoint.name)

    def resolve(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """The drafters that the names stand for, with their models loaded."""
        resolved: list[str] = []
        for name in names:
            if name == "auto":
                if self._auto is None:
                    self._auto = (*FREE_DRAFTERS, *self._choose_models())
                resolved += self._auto
            elif name != "none":
                resolved.append(name)
                if is_model(name):
                    self._load_draft(name)
        return tuple(dict.fromkeys(resolved))

    def _choose_models(self) -> tuple[str, ...]:
        for name in self._candidates():
            try:
                self._load_draft(name)
            except ForedraftError as error:
                log.warning("Going on without the draft %s. %s", name, error)
                continue
            log.info("Drafting with %s, which adds %s.", name, in_units(self._plans[name].bytes))
            return (name,)
        return ()

    def _candidates(self) -> Iterator[str]:
        size = self._plan.bytes
        if sibling := sibling_of(self.checkpoint, size):
            yield sibling
        if (
            size >= _SELF_DRAFT_BYTES
            and self._plan_for("self:int4").bytes <= _AUTO_MEMORY_SHARE * size
        ):
            yield "self:int4"

    def _load_draft(self, name: str) -> None:
        if name not in self.drafts:
            plan = self._plan_for(name)
            cure = "Free some memory, or draft with lookup and recycle."
            require_memory(plan.bytes + _HEADROOM, f"The draft {name}", cure)
            self.drafts[name] = self._load(plan, name)

    def _plan_for(self, name: str) -> Plan:
        if name not in self._plans:
            if name in SELF_DRAFTS:
                self._plans[name] = Plan(self.checkpoint, SELF_DRAFTS[name])
            else:
                # A draft's precision never changes the answer.
                self._plans[name] = Plan(self._draft_checkpoint(name), "int8")
        return self._plans[name]

    def _draft_checkpoint(self, name: str) -> Checkpoint:
        with _suggesting_keywords(name):
            draft = Checkpoint(name, self._progress)
        require_supported(draft)
        # Tuned models add or rename a few special tokens.
        if (agreement := self.tokenizer.agreement(draft.tokenizer)) < 0.95:
            raise ModelError(
                f"{name} cannot draft for {self.checkpoint.name}: their tokenizers differ, and "
                f"agree on only {agreement:.0%} of the token ids. Pick a smaller model of the "
                "same family, or let draft be auto."
            )
        return draft

    def _load(self, plan: Plan, title: str) -> Model:
        tokenizer, text = plan.checkpoint.tokenizer, _SAMPLE
        if chat := tokenizer.has_chat_template:
            text = tokenizer.render([{"role": "user", "content": text}])
        sample = tokenizer.encode(text, len(text), add_special_tokens=not chat) or []
        console = Console(stderr=True)
        with Progress(
            TextColumn("Loading {task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            console=console,
            transient=True,
            disable=not (self._progress and console.is_terminal),
        ) as bar:
            task = bar.add_task(title, total=plan.bytes)
            return plan.load(self._runtime, sample, lambda size: bar.advance(task, size))


def is_model(name: str) -> bool:
    return name not in ("auto", "none", *FREE_DRAFTERS)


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
