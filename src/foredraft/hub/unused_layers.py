"""Warns of a config that names fewer layers than the weights hold."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable

_IN_LAYER = re.compile(r"(.+?)\.(\d{1,9})\.")

log = logging.getLogger("foredraft")


def warn_of_unused_layers(model: str, stored: Iterable[str], used: Iterable[str]) -> None:
    """From tensor names. A stack that is not used at all, such as a vision tower, is no mistake."""
    have, need = _layers(stored), _layers(used)
    unused = [
        f"{stack}.{min(extra)}" + f" to {stack}.{max(extra)}" * (len(extra) > 1)
        for stack in sorted(need)
        if (extra := have[stack] - need[stack])
    ]
    if unused:
        log.warning(
            "The config of %s names fewer layers than its weights hold, which leaves %s "
            "unused. Unless that is meant, use the config that came with these weights.",
            model,
            " and ".join(unused),
        )


def _layers(names: Iterable[str]) -> defaultdict[str, set[int]]:
    stacks = defaultdict[str, set[int]](set)
    for found in filter(None, map(_IN_LAYER.match, names)):
        stacks[found[1]].add(int(found[2]))
    return stacks
