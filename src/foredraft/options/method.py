"""The speculative decoding method: drafters, draft length and verification rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from foredraft.core.contracts import Model, Verifier
from foredraft.core.errors import InputError
from foredraft.drafters import MODEL_FREE_DRAFTERS
from foredraft.drafters.user import MakeDrafter
from foredraft.hub.loaded import Module
from foredraft.verifiers import RULES

SKIP = "self:skip"

DraftChoice = str | Module | Model
Gamma = int | Literal["auto"]

# The verification rule that each setting belongs to.
RULE_OF = {each.name: name for name, rule in RULES.items() for each in fields(rule) if each.init}


@dataclass(frozen=True)
class Method:
    """Under `match`, none of it changes the answer."""

    draft: tuple[DraftChoice, ...] = ("auto",)
    subdraft: tuple[DraftChoice, ...] = ()
    custom: MakeDrafter | None = None  # Replaces `draft`.
    gamma: Gamma = "auto"
    verify: str | Verifier = "match"
    settings: Mapping[str, Any] = field(default_factory=dict)  # Of the verification rule.

    def updated(self, options: Mapping[str, Any]) -> "Method":
        given = {k: options[k] for k in ("draft", "subdraft", "gamma", "verify") if k in options}
        if "draft" in given:
            given = {"subdraft": (), "custom": None, **given}
            if len(given["draft"]) == 1 and not isinstance(given["draft"][0], DraftChoice):
                given |= {"draft": (), "custom": given["draft"][0]}
        kept = self.settings if given.get("verify", self.verify) == self.verify else {}
        settings = {**kept, **{key: options[key] for key in RULE_OF if key in options}}
        method = replace(self, **given, settings=settings)
        method.require_consistent()
        return method

    def verifier(self) -> Verifier:
        return RULES[self.verify](**self.settings) if isinstance(self.verify, str) else self.verify

    @property
    def lossy(self) -> bool:
        return not self.verifier().exact

    @property
    def fixed_gamma(self) -> int | None:
        return None if self.gamma == "auto" else self.gamma

    def require_consistent(self) -> None:
        for option, names in (("draft", self.draft), ("subdraft", self.subdraft)):
            if "none" in names and len(names) > 1:
                raise InputError(f"{option} cannot be both none and a drafter. Remove one.")
            if not all(isinstance(name, DraftChoice) for name in names):
                raise InputError("A drafter of your own works alone. Give it as the only draft.")
        models = [name for name in self.draft if name == "auto" or is_model(name)]
        if any(name != "none" for name in self.subdraft) and not models:
            raise InputError(
                "subdraft speeds up a draft model, but draft names none. Set draft to a model or "
                "to self:int4, or remove subdraft."
            )
        for name in self.subdraft:
            if name in self.draft and is_model(name):
                raise InputError(f"{name} cannot be its own subdraft. Pick a cheaper drafter.")
        for key in self.settings:
            if RULE_OF[key] != self.verify:
                raise InputError(
                    f"{key} is a setting of the lossy rule {RULE_OF[key]}. Set verify to "
                    f"{RULE_OF[key]}, or remove {key}.",
                    option=key,
                )
        if self.lossy and len(models) > 1:
            raise InputError(
                "A lossy rule mixes the target with one draft model, but draft names several. Keep "
                "one, and give a cheaper one as subdraft."
            )
        if hasattr(self.verifier(), "length_rule") and not models and self.draft != ("none",):
            raise InputError(
                f"The rule {self.verify} needs a draft model's probabilities, and this draft has "
                "none. Set draft to a model or to self:int4, or use lenient or threshold."
            )


def is_model(drafter: DraftChoice) -> bool:
    return drafter not in ("auto", "none", *MODEL_FREE_DRAFTERS)


def is_skipping(drafter: DraftChoice) -> bool:
    return isinstance(drafter, str) and drafter.partition("=")[0] == SKIP
