"""Assembles a request's drafter from names."""

from dataclasses import dataclass, field

from foredraft.api.models import Models, is_model
from foredraft.api.options import Method
from foredraft.core.contracts import Cache, Drafter, Source
from foredraft.core.errors import InputError
from foredraft.drafters import FREE_DRAFTERS
from foredraft.drafters.chain import ChainDrafter
from foredraft.drafters.lookup import Prediction
from foredraft.drafters.model import ModelSource, Team
from foredraft.drafters.source import FreeSource, Scene
from foredraft.drafters.tree import TreeDrafter
from foredraft.engine.loop import Engine

Levels = list[tuple[str, ...]]  # The target's drafters, then those of its draft models, and so on.


@dataclass
class Slot:
    """What one request leaves for the next."""

    cache: Cache
    source: Source | None = None  # That the caches were opened on.
    draft_caches: dict[str, Cache] = field(default_factory=dict)
    prompt: list[int] = field(default_factory=list)
    free: dict[str, FreeSource] = field(default_factory=dict)

    def reads(self, source: Source | None) -> bool:
        if source and self.source and source.tokens:
            return source.tokens == self.source.tokens
        return source is self.source

    def begin(self, prompt: list[int]) -> None:
        """Drafters keep what they learnt only for a later turn of the same conversation."""
        follows = len(prompt) > len(self.prompt) and prompt[: len(self.prompt)] == self.prompt
        kept = {name: source for name, source in self.free.items() if follows and source.lasting}
        self.free = {name: kept.get(name) or make() for name, make in FREE_DRAFTERS.items()}
        self.prompt = prompt


def require_sound(method: Method) -> None:
    """Judges by the names alone, so that a mistake costs no download."""
    if set(method.subdraft) - {"none"} and set(method.draft) <= {"none", *FREE_DRAFTERS}:
        raise InputError(
            "subdraft speeds up a draft model, but draft names none. Set draft to a model or to "
            "self:int4, or leave subdraft out."
        )
    for name in method.subdraft:
        if name in method.draft and is_model(name):
            raise InputError(f"{name} cannot be its own subdraft. Pick a cheaper drafter.")


def arrange(method: Method, models: Models) -> Levels:
    """Each subdraft drafts for the last model named before it."""
    require_sound(method)
    levels = [models.resolve(method.draft)]
    names: list[str] = []
    for name in models.resolve(method.subdraft):
        if name in FREE_DRAFTERS:
            names.append(name)
        elif name not in levels[0]:  # Which `auto`, at either level, can bring about.
            levels.append((*names, name))
            names = []
    return [*levels, tuple(names)] if names else levels


def assemble(
    method: Method,
    prediction: list[int],
    scene: Scene,
    slot: Slot,
    models: Models,
    engine: Engine,
) -> Drafter | None:
    levels = [
        tuple(name for name in names if models.can_read(name, slot.source))
        for names in arrange(method, models)
    ]
    if not levels[0] or method.gamma == 0:
        return None
    controller, target = engine.controller, engine.model

    def model_source(name: str, subdraft: Team) -> ModelSource:
        model, borrowed = models.drafts[name], models.borrows(name)
        if not borrowed and slot.source is None and name not in slot.draft_caches:
            slot.draft_caches[name] = model.open()
        cache = slot.cache if borrowed else slot.draft_caches.get(name)
        record = controller.record_of(name, model.weight_bytes / target.weight_bytes)
        return ModelSource(
            name,
            model,
            cache,
            record,
            scene,
            controller.clock,
            target.vocabulary,
            borrowed,
            subdraft,
        )

    team = Team()
    for names in reversed(levels):
        team = Team(
            [slot.free[name] for name in names if name in slot.free],
            [model_source(name, team) for name in names if name not in slot.free],
        )
    if prediction:
        team = Team([*team.free, Prediction(prediction, len(scene.text))], team.models)
    shapes = {target.shape, *(source.model.shape for source in team.members().models)}
    if method.gamma == "auto" and scene.coupled and shapes == {"tree"}:
        return TreeDrafter(team, scene, controller)
    return ChainDrafter(team, scene, controller, None if method.gamma == "auto" else method.gamma)
