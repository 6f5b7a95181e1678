"""The drafters, and the builders that merge their candidates into a tree or a chain."""

from collections.abc import Callable

from foredraft.drafters.context import ModelFreeDrafter
from foredraft.drafters.lookup import Lookup
from foredraft.drafters.recycle import Recycle

MODEL_FREE_DRAFTERS: dict[str, Callable[[], ModelFreeDrafter]] = {
    "lookup": Lookup,
    "recycle": Recycle,
}
