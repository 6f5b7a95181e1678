"""Verification rules, which decide which draft tokens are accepted."""

from typing import Any

from foredraft.verifiers.bild import BigLittle
from foredraft.verifiers.block import Block
from foredraft.verifiers.lenient import Lenient
from foredraft.verifiers.match import Match
from foredraft.verifiers.rejection import Rejection
from foredraft.verifiers.threshold import Threshold

# Dataclasses, whose fields are the options of their rule. Each request makes its own.
RULES: dict[str, type[Any]] = {
    "match": Match,
    "rejection": Rejection,
    "block": Block,
    "lenient": Lenient,
    "threshold": Threshold,
    "bild": BigLittle,
}
