"""Assembles a request's drafter from names."""

from collections.abc import Sequence
from dataclasses import replace

from foredraft.api.method import Method, is_model, is_skipping
from foredraft.api.models import Models
from foredraft.api.slots import Slot as Slot
from foredraft.control.pace import AdaptiveExit, Pace
from foredraft.core.contracts import Cache, Model, TimedDrafter
from foredraft.drafters import FREE_DRAFTERS
from foredraft.drafters.chain import ChainDrafter
from foredraft.drafters.custom import Custom
from foredraft.drafters.lookup import Prediction
from foredraft.drafters.model import ModelSource, Team
from foredraft.drafters.paced import PacedDrafter
from foredraft.drafters.source import FreeSource, Scene
from foredraft.drafters.tree import TreeDrafter
from foredraft.engine.loop import Engine

Levels = list[tuple[str, ...]]  # The target's drafters, then those of its draft models, and so on.


def arrange(method: Method, models: Models) -> Levels:
    """Each subdraft drafts for the last model named before it."""
    levels = [models.drafters(method)]
    names: list[str] = []
    if method.lossy and (writers := tuple(filter(is_model, levels[0]))):
        # The answer depends on who guesses, so the free drafters only speed the model up.
        levels, names = [writers], [name for name in levels[0] if not is_model(name)]
    for name in models.resolve(method.subdraft):
        if name in FREE_DRAFTERS:
            names.append(name)
        elif name not in levels[0]:  # Which `auto`, at either level, can bring about.
            levels.append((*names, name))
            names = []
    return [*levels, tuple(names)] if names else levels


def gather(method: Method, scene: Scene, slot: Slot, models: Models, engine: Engine) -> Team:
    def model_source(name: str, subdraft: Team, trimmed: bool) -> ModelSource:
        model, borrowed = models.drafts[name], models.borrows(name)
        if not borrowed and slot.source is None and name not in slot.draft_caches:
            slot.draft_caches[name] = model.open()
        cache = slot.cache if borrowed else slot.draft_caches.get(name)
        return source_of(name, model, cache, scene, engine, borrowed, subdraft, trimmed)

    team = Team()
    for depth, level in reversed(list(enumerate(arrange(method, models)))):
        names = [name for name in level if models.can_read(name, slot.source)]
        trimmed = depth > 0 or not method.lossy
        team = Team(
            [slot.free[name] for name in names if name in slot.free],
            [model_source(name, team, trimmed) for name in names if name not in slot.free],
        )
    return team


def source_of(
    name: str,
    model: Model,
    cache: Cache | None,
    scene: Scene,
    engine: Engine,
    borrowed: bool = False,
    subdraft: Team | None = None,
    trimmed: bool = True,
) -> ModelSource:
    controller, target = engine.controller, engine.model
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
        subdraft or Team(),
        trimmed,
    )


def assemble(
    method: Method,
    prediction: list[int],
    scene: Scene,
    slot: Slot,
    models: Models,
    engine: Engine,
    extras: Sequence[FreeSource] = (),
) -> TimedDrafter | None:
    """`extras` join a team that guesses anyway. A prediction is tried even without one."""
    if method.gamma == 0:
        return None
    team = gather(method, scene, slot, models, engine)
    free = [*team.free, *(extras if team.free or team.models else ())]
    if prediction:
        free.append(Prediction(prediction, len(scene.text)))
    if not (method.lossy and team.models):  # Such a model guesses alone.
        team = replace(team, free=free)
    return drafter_for(method, team, scene, engine)


def drafter_for(method: Method, team: Team, scene: Scene, engine: Engine) -> TimedDrafter | None:
    controller, target, gamma = engine.controller, engine.model, method.fixed_gamma
    if gamma == 0 or target.shape == "plain":
        return None
    if method.custom:
        chains_only = target.shape != "tree" or not scene.coupled or method.lossy
        return Custom(method.custom, scene, target.vocabulary, chains_only, gamma, controller.clock)
    if not team.free and not team.models:
        return None
    if method.lossy:
        pace: Pace = getattr(method.verifier(), "pace", Pace)()
        pace.longest = gamma or pace.longest
        if team.models:
            return PacedDrafter(team, scene, controller, pace)
        return ChainDrafter(team, scene, controller, pace.longest)
    if not (gamma or team.free or team.models[1:]) and is_skipping(team.models[0].name):
        return PacedDrafter(team, scene, controller, AdaptiveExit())
    shapes = {target.shape, *(source.model.shape for source in team.members().models)}
    if not gamma and scene.coupled and shapes == {"tree"}:
        return TreeDrafter(team, scene, controller)
    return ChainDrafter(team, scene, controller, gamma)
