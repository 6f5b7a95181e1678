"""Rules that decide which guesses stand."""

from foredraft.core.contracts import Verifier
from foredraft.verifiers.match import Match
from foredraft.verifiers.rejection import Rejection

RULES: dict[str, Verifier] = {"match": Match(), "rejection": Rejection()}
