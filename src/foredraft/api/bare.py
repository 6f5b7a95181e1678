"""Runs a model that has no checkpoint or tokenizer."""

import secrets
from collections.abc import Collection, Sequence

from foredraft.api.method import Gamma, Method
from foredraft.api.options import Names, checked
from foredraft.api.teams import drafter_for, source_of
from foredraft.control.controller import Controller
from foredraft.core.contracts import Model, Verifier
from foredraft.core.errors import InputError, shown
from foredraft.core.results import Result
from foredraft.core.sampling import Sampler, Sampling
from foredraft.drafters import FREE_DRAFTERS
from foredraft.drafters.model import Team
from foredraft.drafters.source import Scene
from foredraft.engine.answer import Answer
from foredraft.engine.loop import Engine
from foredraft.engine.request import Request
from foredraft.engine.tally import Tally
from foredraft.engine.transcript import Transcript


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
    method, engine, text = Method().updated(options), Engine(model, Controller()), list(prompt)
    sampling = Sampling(temperature, seed=options.get("seed", secrets.randbits(64)))
    verifier, sampler = method.verifier(), Sampler(sampling, text, model.vocabulary)
    scene = Scene(sampler, verifier.coupled, None, end_tokens)
    drafter = drafter_for(method, _team(method, scene, engine), scene, engine)
    answer = Answer(
        text,
        Transcript(lambda tokens: "", ()),
        Tally(len(text), 0, engine.controller.clock(), lambda: engine.pass_seconds),
        end_tokens,
        min(len(text) + max_tokens, model.context),
        exact=verifier.exact or drafter is None,
    )
    request = Request(sampler, model.open(), drafter, verifier, answer)
    while answer.result is None:
        engine.step([request])
    return answer.result


def _team(method: Method, scene: Scene, engine: Engine) -> Team:
    free, models = [], []
    for number, each in enumerate(method.draft, start=1):
        if isinstance(each, Model):
            name = f"{type(each).__name__} {number}"
            models.append(source_of(name, each, each.open(), scene, engine, trimmed=False))
        elif isinstance(each, str) and each in FREE_DRAFTERS:
            free.append(FREE_DRAFTERS[each]())
        elif each != "none":
            raise InputError(
                f"decode cannot draft with {shown(each)}. Use none, lookup, recycle, a Model or a "
                "drafter of your own."
            )
    return Team(() if method.lossy and models else free, models)
