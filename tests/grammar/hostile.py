"""Schemas that llguidance cannot take, and a view of the processes that it runs in."""

import psutil

CHAINED = {
    "$ref": "#/$defs/0",
    "$defs": {
        **{
            str(n): {"type": "object", "properties": {"next": {"$ref": f"#/$defs/{n + 1}"}}}
            for n in range(1000)
        },
        "1000": {"type": "null"},
    },
}
GREEDY = {"type": "string", "pattern": "^" + "a?" * 30000 + "$"}
# This one compiles, and runs out of memory only in the course of an answer.
LATE = {"type": "string", "pattern": "^[bc]{20}" + "a?" * 30000 + "$"}
CRASHING = {"type": "integer", "minimum": 1 - 2**63, "maximum": 1 - 2**63}
HOSTNAME = {"type": "string", "pattern": r"^([A-Za-z0-9-]{1,63}\.?){1,127}$"}


def workers():
    found = set()
    for child in psutil.Process().children(recursive=True):
        try:
            if any(part.endswith("grammar/worker.py") for part in child.cmdline()):
                found.add(child)
        except psutil.Error:  # It has just ended.
            continue
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
