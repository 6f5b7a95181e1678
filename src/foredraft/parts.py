"""The contracts for drafters, verification rules and models of your own. See docs/extending.md."""

from foredraft.api.decode import decode
from foredraft.core.contracts import Cache, Drafter, Model, Segment, Verifier
from foredraft.core.draft import ROOT, Budget, Draft, Guess, Verdict
from foredraft.core.sampling import Sampler
from foredraft.runtimes.stateless import Stateless

__all__ = [
    "ROOT",
    "Budget",
    "Cache",
    "Draft",
    "Drafter",
    "Guess",
    "Model",
    "Sampler",
    "Segment",
    "Stateless",
    "Verdict",
    "Verifier",
    "decode",
]
