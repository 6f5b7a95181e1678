"""Assembles a request's drafter from names."""

from collections.abc import Sequence
from dataclasses import replace

from foredraft.control.length_rules import AdaptiveExit, LengthRule
from foredraft.core.contracts import Cache, Model, TimedDrafter
from foredraft.drafters import MODEL_FREE_DRAFTERS
from foredraft.drafters.chain import ChainDrafter
from foredraft.drafters.context import DraftContext, ModelFreeDrafter
from foredraft.drafters.lookup import PredictionLookup
from foredraft.drafters.model import DrafterSet, DraftModel
from foredraft.drafters.ruled import RuleDrafter
from foredraft.drafters.tree import TreeDrafter
from foredraft.drafters.user import UserDrafter
from foredraft.engine.loop import Engine
from foredraft.engine.prefix_cache import CacheEntry
from foredraft.loading.models import Models
from foredraft.options.method import Method, is_model, is_skipping

Levels = list[tuple[str, ...]]  # The target's drafters, then those of its draft models, and so on.


def drafter_levels(method: Method, models: Models) -> Levels:
    """Each subdraft drafts for the last model named before it."""
    levels = [models.drafters(method)]
    names: list[str] = []
    if method.lossy and (writers := tuple(filter(is_model, levels[0]))):
        # The answer depends on who guesses, so the free drafters only speed the model up.
        levels, names = [writers], [name for name in levels[0] if not is_model(name)]
    for name in models.resolve(method.subdraft):
        if name in MODEL_FREE_DRAFTERS:
            names.append(name)
        elif name not in levels[0]:  # Which `auto`, at either level, can bring about.
            levels.append((*names, name))
            names = []
    return [*levels, tuple(names)] if names else levels


def drafter_set(
    method: Method, context: DraftContext, entry: CacheEntry, models: Models, engine: Engine
) -> DrafterSet:
    def model_source(name: str, subdraft: DrafterSet, trimmed: bool) -> DraftModel:
        model, borrowed = models.drafts[name], models.shares_kv_cache(name)
        if not borrowed and entry.source is None and name not in entry.draft_caches:
            entry.draft_caches[name] = model.open()
        cache = entry.cache if borrowed else entry.draft_caches.get(name)
        return draft_model(name, model, cache, context, engine, borrowed, subdraft, trimmed)

    drafters = DrafterSet()
    for depth, level in reversed(list(enumerate(drafter_levels(method, models)))):
        names = [name for name in level if models.fits_source(name, entry.source)]
        trimmed = depth > 0 or not method.lossy
        drafters = DrafterSet(
            [entry.model_free[name] for name in names if name in entry.model_free],
            [
                model_source(name, drafters, trimmed)
                for name in names
                if name not in entry.model_free
            ],
        )
    return drafters


def draft_model(
    name: str,
    model: Model,
    cache: Cache | None,
    context: DraftContext,
    engine: Engine,
    borrowed: bool = False,
    subdraft: DrafterSet | None = None,
    trimmed: bool = True,
) -> DraftModel:
    policy, target = engine.policy, engine.model
    record = policy.record_of(name, model.weight_bytes / target.weight_bytes)
    return DraftModel(
        name,
        model,
        cache,
        record,
        context,
        policy.clock,
        target.vocabulary,
        borrowed,
        subdraft or DrafterSet(),
        trimmed,
    )


def build_drafter(
    method: Method,
    prediction: list[int],
    context: DraftContext,
    entry: CacheEntry,
    models: Models,
    engine: Engine,
    extras: Sequence[ModelFreeDrafter] = (),
) -> TimedDrafter | None:
    """`extras` join a team that guesses anyway. A prediction is tried even without one."""
    if method.gamma == 0:
        return None
    drafters = drafter_set(method, context, entry, models, engine)
    free = [*drafters.free, *(extras if drafters.free or drafters.models else ())]
    if prediction:
        free.append(PredictionLookup(prediction, len(context.text)))
    if not (method.lossy and drafters.models):  # Such a model guesses alone.
        drafters = replace(drafters, free=free)
    return drafter_for(method, drafters, context, engine)


def drafter_for(
    method: Method, drafters: DrafterSet, context: DraftContext, engine: Engine
) -> TimedDrafter | None:
    policy, target, gamma = engine.policy, engine.model, method.fixed_gamma
    if gamma == 0 or target.shape == "plain":
        return None
    if method.custom:
        chains_only = target.shape != "tree" or not context.coupled or method.lossy
        return UserDrafter(
            method.custom, context, target.vocabulary, chains_only, gamma, policy.clock
        )
    if not drafters.free and not drafters.models:
        return None
    if method.lossy:
        length_rule: LengthRule = getattr(method.verifier(), "length_rule", LengthRule)()
        length_rule.max_length = gamma or length_rule.max_length
        if drafters.models:
            return RuleDrafter(drafters, context, policy, length_rule)
        return ChainDrafter(drafters, context, policy, length_rule.max_length)
    if not (gamma or drafters.free or drafters.models[1:]) and is_skipping(drafters.models[0].name):
        return RuleDrafter(drafters, context, policy, AdaptiveExit())
    shapes = {target.shape, *(source.model.shape for source in drafters.members().models)}
    if not gamma and context.coupled and shapes == {"tree"}:
        return TreeDrafter(drafters, context, policy)
    return ChainDrafter(drafters, context, policy, gamma)
