"""Checks a request against its model, at no cost in passes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from foredraft.api.generation_config import Defaults, Settings
from foredraft.api.method import Method
from foredraft.api.models import Models
from foredraft.api.prompts import Encoded, Encoder
from foredraft.api.response_format import schema_of
from foredraft.core.errors import InputError
from foredraft.hub.grammar import Grammar, compact_json


@dataclass(frozen=True)
class Order:
    prompt: Encoded
    method: Method
    settings: Settings
    end_tokens: Collection[int]
    prediction: list[int]
    grammar: Grammar | None
    alternatives: int | None  # For each log-probability, if those are wanted.


def make_order(
    prompt: Encoded,
    options: Mapping[str, Any],
    method: Method,
    defaults: Defaults,
    encoder: Encoder,
    models: Models,
    choice: int,
    lark: str | None,
) -> Order:
    target, end_tokens = models.target, defaults.end_tokens
    beams = defaults.beams(options, method.verify, models.overlap)
    if options.get("prediction") and (method.lossy or method.custom):
        raise InputError(
            "A prediction goes with neither a lossy rule nor a drafter of your own. Leave one out.",
            option="prediction",
        )
    if beams > 1 and method.custom:
        raise InputError("A drafter of your own guesses one text, not beams. Set beams to 1.")
    if any(not 0 <= token < target.vocabulary for token in options.get("logit_bias", ())):
        raise InputError(
            f"logit_bias names a token that this model lacks. Its ids run from 0 to "
            f"{target.vocabulary - 1:,}.",
            option="logit_bias",
        )
    settings = defaults.settings(options, prompt, target.context, beams, choice)
    schema = schema_of(options.get("response_format", {"type": "text"}))
    grammar = None
    if written := lark or (schema is not None and compact_json(schema)):
        trie = models.checkpoint.tokenizer.trie(target.vocabulary, end_tokens)
        grammar = Grammar(trie, written, defaults.free_from(prompt))
        settings = replace(settings, constraints=[*settings.constraints, grammar])
        end_tokens = grammar.end_tokens
    prediction = encoder.prediction(options.get("prediction", ""))
    return Order(prompt, method, settings, end_tokens, prediction, grammar, options.get("logprobs"))
