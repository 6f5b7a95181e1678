"""A model under one set of options, with the parts of it that measuring needs."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from foredraft.api.llm import LLM
from foredraft.api.method import RULE_OF, Method
from foredraft.api.options import checked
from foredraft.api.orders import Order
from foredraft.api.prompts import Encoded
from foredraft.api.teams import arrange
from foredraft.core.contracts import PREFILL_ROWS, Model, Source, chain, rewind
from foredraft.core.draft import Logits
from foredraft.core.errors import InputError
from foredraft.core.results import Result
from foredraft.core.sampling import Sampler
from foredraft.core.scores import on_host
from foredraft.hub.checkpoint import Checkpoint
from foredraft.workbench.prompt_files import Case

_SPECULATION = {"draft", "subdraft", "gamma", "verify", *RULE_OF}
# How far rounding moves a logit on torch, over the largest logit. A half-width type rounds the
# logit itself, by up to two steps. In float32 the sums behind it err by more than that.
_ROUNDING = {"torch.bfloat16": 2 * 2**-7, "torch.float16": 2 * 2**-10}
_FLOAT32_ROUNDING = 128 * 2**-23

log = logging.getLogger("foredraft")


@dataclass(frozen=True)
class Skipped:
    place: str
    reason: str


class Reader:
    """Has a model read a prompt and an answer that it did not write."""

    def __init__(self, model: Model, prompt: Encoded) -> None:
        self.model, self.prompt = model, prompt
        source = prompt.source
        self.cache = model.open(source and Source(self._known(source.tokens)))

    def read(self, text: Sequence[int]) -> None:
        """All but the last token, whose logits come next."""
        text = self._known(text)
        rewind(self.cache, text)
        while unseen := text[self.cache.length : -1][:PREFILL_ROWS]:
            self.model.forward([chain(self.cache, unseen, 0)])
            self.cache.commit(range(len(unseen)))

    def logits(
        self,
        answer: Sequence[int],
        rows: int = 64,
        groups: Callable[[int], Sequence[int]] = lambda length: (),
    ) -> Iterator[Logits]:
        """Those before each token of the answer, as far as the model's context reaches."""
        self.read(self.prompt.tokens)
        text = self._known([*self.prompt.tokens, *answer[:-1]])
        fed = text[self.cache.length : self.model.context]
        for start in range(0, len(fed), rows):
            part = fed[start : start + rows]
            logits = self.model.forward([chain(self.cache, part, len(part))], groups(start))
            self.cache.commit(range(len(part)))
            yield from on_host(logits)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """A draft may have a shorter table of embeddings."""
        return [token if token < self.model.vocabulary else 0 for token in tokens]


@dataclass(frozen=True)
class Subject:
    llm: LLM
    options: Mapping[str, Any]
    raw: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # As the user gave them.

    def but(self, **options: Any) -> "Subject":
        return replace(self, options={**self.options, **options})

    def plain(self) -> "Subject":
        kept = {key: value for key, value in self.options.items() if key not in _SPECULATION}
        off = {"draft": "none", "gamma": 0, "verify": "match", "beams": self.beams}
        return replace(self, options=kept | off)

    def twin(self) -> "Subject":
        """The same weights, with a controller that learns from no other configuration."""
        llm = copy.copy(self.llm)
        llm._runner = llm._runner.twin()
        return replace(self, llm=llm)

    def answer(self, case: Case) -> Result:
        """From empty caches."""
        self.llm.reset()
        *_, last = self.llm.stream(case.prompt, raw=self.raw, **self.options)
        assert last.result is not None
        return last.result

    @property
    def checkpoint(self) -> Checkpoint:
        return self.llm._runner.models.checkpoint

    @property
    def model(self) -> Model:
        return self.llm._runner.engine.model

    @property
    def gamma(self) -> int:
        """0 unless it is fixed."""
        return self._method.fixed_gamma or 0

    @property
    def coupled(self) -> bool:
        return self._method.verifier().coupled

    @property
    def exact(self) -> bool:
        return not self._method.lossy

    @property
    def beams(self) -> int:
        return self.llm._runner.defaults.beams(self.options, self._method.verify)

    @property
    def description(self) -> str:
        where = "the native runtime" if self._native else f"torch, in {self._dtype[6:]}"
        weights: str = self.settings.get("weights", "stored")
        return f"{self.checkpoint.name} on {where}" + f", {weights}" * (weights != "stored")

    @property
    def weight_format(self) -> str:
        if not self._native:
            return self._dtype.removeprefix("torch.")
        if (asked := str(self.settings.get("weights", "stored"))) != "stored":
            return asked
        kind, _ = max(self.checkpoint.shapes.values(), key=lambda each: math.prod(each[1]))
        return f"as stored, {kind}"

    @property
    def runtime(self) -> str:
        models = self.llm._runner.models
        if self._native:
            return f"native, {models.runtimes.kernels} kernels"
        return f"torch, on {models._plan.device}"

    @property
    def threads(self) -> int:
        if self._native:
            return self.llm._runner.models.runtimes.threads
        import torch

        return torch.get_num_threads()

    @property
    def drafters(self) -> list[str]:
        """Of every level, with `auto` resolved."""
        return [name for level in arrange(self._method, self.llm._runner.models) for name in level]

    def encode(self, case: Case) -> Encoded:
        encoder = self.llm._runner.encoder
        if isinstance(case.prompt, str):
            return encoder.prompt(case.prompt, self.raw)
        return encoder.conversation(case.prompt)

    def order(self, prompt: Encoded) -> Order:
        return self.llm._runner.order(prompt, checked(self.options))

    def sampler(self, prompt: Encoded) -> Sampler:
        """At the answer's first token. Append each token to its text."""
        settings, vocabulary = self.order(prompt).settings, self.model.vocabulary
        return Sampler(settings.sampling, list(prompt.tokens), vocabulary, settings.constraints)

    def reader(self, case: Case, draft: str | None = None) -> Reader:
        return Reader(self.model if draft is None else self.draft(draft), self.encode(case))

    def tolerance(self, logits: Logits) -> float:
        """The native runtime gives the same bits in any pass."""
        if self._native:
            return 0.0
        largest = float(np.abs(logits[np.isfinite(logits)]).max(initial=1))
        return largest * _ROUNDING.get(self._dtype, _FLOAT32_ROUNDING)

    def load(self, draft: str) -> bool:
        """False if the target takes no guesses."""
        return bool(self.llm._runner.models.resolve([draft]))

    def load_drafts(self) -> None:
        arrange(self._method, self.llm._runner.models)

    def draft(self, name: str) -> Model:
        return self.llm._runner.models.drafts[name]

    def drafts(self, case: Case) -> list[str]:
        """The models that guess for the target on this prompt."""
        models, prompt = self.llm._runner.models, self.encode(case)
        names = arrange(self._method, models)[0]
        return [name for name in names if name in models.drafts and self.can_read(name, prompt)]

    def borrows(self, draft: str) -> bool:
        return self.llm._runner.models.borrows(draft)

    def can_read(self, draft: str, prompt: Encoded) -> bool:
        fits = len(prompt.tokens) <= self.draft(draft).context
        return fits and self.llm._runner.models.can_read(draft, prompt.source)

    def weights(self) -> dict[int, int]:
        """The bytes of each model that it uses, by a key that is the same wherever that is used."""
        models = self.llm._runner.models
        names = self.drafters
        plans = [models._plan, *(models._plans[name] for name in names if name in models._plans)]
        return {id(plan): plan.bytes for plan in plans}

    @property
    def _method(self) -> Method:
        return self.llm._runner._method.updated(checked(self.options))

    @property
    def _native(self) -> bool:
        return self.llm._runner.models._plan.native_plan is not None

    @property
    def _dtype(self) -> str:
        on_torch: Any = self.model
        return str(on_torch._network.module.dtype)


def usable(
    subjects: Iterable[Subject], cases: Iterable[Case], limit: int | None = None
) -> tuple[list[Case], list[Skipped]]:
    """A prompt that a model cannot take is reported before any time is spent, and left out."""
    subjects, kept, skipped = list(subjects), list[Case](), list[Skipped]()
    for case in cases:
        if len(kept) == limit:
            break
        try:
            for subject in subjects:
                subject.encode(case)
            kept.append(case)
        except InputError as error:
            skipped.append(Skipped(case.place, str(error)))
    if not kept:
        raise InputError(f"No prompt can be used. {skipped[0].place}: {skipped[0].reason}")
    for each in skipped:
        log.warning("Skipping %s: %s", each.place, each.reason)
    return kept, skipped
