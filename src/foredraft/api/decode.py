"""Runs a model that has no checkpoint or tokenizer."""

import secrets
from collections.abc import Collection, Sequence

from foredraft.control.policy import DraftPolicy
from foredraft.core.contracts import Model, Verifier
from foredraft.core.errors import InputError, shown
from foredraft.core.results import Result
from foredraft.core.sampling import Sampler, Sampling
from foredraft.drafters import MODEL_FREE_DRAFTERS
from foredraft.drafters.context import DraftContext
from foredraft.drafters.model import DrafterSet
from foredraft.engine.answer import Answer
from foredraft.engine.detokenizer import Detokenizer
from foredraft.engine.loop import Engine
from foredraft.engine.sequence import TokenSequence
from foredraft.engine.stats import StatsCounter
from foredraft.options.checks import Names, checked
from foredraft.options.method import Gamma, Method
from foredraft.requests.drafters import draft_model, drafter_for


def decode(
    model: Model,
    prompt: Sequence[int],
    *,
    max_tokens: int,
    draft: Names = ("lookup", "recycle"),
    gamma: Gamma = "auto",
    verify: str | Verifier = "match",
    temperature: float = 0.0,
    seed: int | None = None,
    end_tokens: Collection[int] = (),
) -> Result:
    """Continue token ids with any `Model`. The result has no text."""
    if not isinstance(model, Model):
        raise InputError(f"model must follow the Model contract, which {shown(model)} does not.")
    if not 0 < len(prompt) < model.context or not all(0 <= t < model.vocabulary for t in prompt):
        raise InputError(
            f"The prompt must be 1 to {model.context - 1:,} token ids under {model.vocabulary:,}."
        )
    speculation = {"draft": draft, "gamma": gamma, "verify": verify}
    options = checked(
        {**speculation, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    )
    method, engine, text = Method().updated(options), Engine(model, DraftPolicy()), list(prompt)
    sampling = Sampling(temperature, seed=options.get("seed", secrets.randbits(64)))
    verifier, sampler = method.verifier(), Sampler(sampling, text, model.vocabulary)
    context = DraftContext(sampler, verifier.coupled, None, end_tokens)
    drafter = drafter_for(method, _drafters(method, context, engine), context, engine)
    answer = Answer(
        text,
        Detokenizer(lambda tokens: "", ()),
        StatsCounter(len(text), 0, engine.policy.clock(), lambda: engine.pass_seconds),
        end_tokens,
        min(len(text) + max_tokens, model.context),
        exact=verifier.exact or drafter is None,
    )
    sequence = TokenSequence(sampler, model.open(), drafter, verifier, answer)
    while answer.result is None:
        engine.step([sequence])
    return answer.result


def _drafters(method: Method, context: DraftContext, engine: Engine) -> DrafterSet:
    model_free, models = [], []
    for number, each in enumerate(method.draft, start=1):
        if isinstance(each, Model):
            name = f"{type(each).__name__} {number}"
            models.append(draft_model(name, each, each.open(), context, engine, trimmed=False))
        elif isinstance(each, str) and each in MODEL_FREE_DRAFTERS:
            model_free.append(MODEL_FREE_DRAFTERS[each]())
        elif each != "none":
            raise InputError(
                f"decode cannot draft with {shown(each)}. Use none, lookup, recycle, a Model or a "
                "drafter of your own."
            )
    return DrafterSet(() if method.lossy and models else model_free, models)
