"""A user's own drafter, timed, and held to the contract."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from foredraft.core.contracts import (
    Drafter,
    HiddenStateModel,
    HiddenStateReader,
    Model,
)
from foredraft.core.draft import ROOT, Budget, Draft, Guess, Logits, Verdict
from foredraft.core.errors import InputError, shown
from foredraft.drafters.context import DraftContext
from foredraft.drafters.passes import Drafting

MakeDrafter = Callable[[list[int]], Drafter]  # Given the request's text, which goes on growing.


class UserDrafter:
    def __init__(
        self,
        make: MakeDrafter,
        context: DraftContext,
        target: Model,
        chains_only: bool,
        gamma: int | None,
        clock: Callable[[], float],
    ) -> None:
        self._inner = make(context.text)
        self._name = type(self._inner).__name__
        if not all(hasattr(self._inner, method) for method in ("propose", "observe")):
            raise InputError(f"A drafter needs propose and observe, and {self._name} lacks one.")
        self._vocabulary, self._chains_only, self._gamma = target.vocabulary, chains_only, gamma
        self._clock = clock
        self.seconds = {self._name: 0.0}
        self.readers: list[HiddenStateReader] = []
        if isinstance(self._inner, HiddenStateReader):
            self._require_layers(self._inner.layers, target)
            self.readers.append(self._inner)

    def prepare(self) -> bool:
        return True

    def propose(self, budget: Budget) -> Drafting[Draft]:
        yield from ()  # It runs any model of its own by itself.
        budget = replace(budget, depth=min(budget.depth, self._gamma or budget.depth))
        started = self._clock()
        draft = self._inner.propose(budget)
        self.seconds[self._name] += self._clock() - started
        if not isinstance(draft, Draft) or not all(isinstance(g, Guess) for g in draft.guesses):
            raise InputError(
                f"{self._name}.propose must return a Draft of Guesses, not {shown(draft)}."
            )
        for node, guess in enumerate(draft.guesses):
            if not isinstance(guess.token, Integral) or not 0 <= guess.token < self._vocabulary:
                raise self._fault(f"{shown(guess.token)}, which is not a token id of this model")
            if guess.q is not None and not (
                np.shape(guess.q) == (self._vocabulary,) and guess.q[guess.token] > 0
            ):
                raise self._fault("a token whose q is not a distribution that could have given it")
            if not ROOT <= guess.parent < node:
                raise self._fault("a token before its parent. Put parents first")
            if self._chains_only and guess.parent != node - 1:
                raise self._fault(
                    "a tree, but the verification rule takes one chain. Set verify to match"
                )
        named = [
            replace(g, token=int(g.token), drafter=g.drafter or self._name) for g in draft.guesses
        ]
        return Draft(named).within(budget.depth)

    def observe(self, draft: Draft, verdict: Verdict, logits: Logits) -> None:
        started = self._clock()
        self._inner.observe(draft, verdict, logits)
        self.seconds[self._name] += self._clock() - started

    def _require_layers(self, layers: Sequence[str], target: Model) -> None:
        known = target.layers if isinstance(target, HiddenStateModel) else ()
        if not isinstance(layers, list | tuple) or not all(layer in known for layer in layers):
            having = f"{known[0]}, {known[1]} to {known[-2]}, and {known[-1]}" if known else "none"
            raise InputError(
                f"{self._name}.layers must list layers of the target, not {shown(layers)}. The "
                f"target gives the hidden states of {having}."
            )

    def _fault(self, what: str) -> InputError:
        return InputError(f"{self._name} proposed {what}.")
