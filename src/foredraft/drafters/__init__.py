"""Sources of guesses, and the two ways to make a draft from them: a tree or a chain."""

from collections.abc import Callable

from foredraft.drafters.lookup import Lookup
from foredraft.drafters.recycle import Recycle
from foredraft.drafters.source import FreeSource

FREE_DRAFTERS: dict[str, Callable[[], FreeSource]] = {"lookup": Lookup, "recycle": Recycle}
