"""Where and how a report's figures were measured."""

import os
import platform
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from importlib.metadata import version
from pathlib import Path

from foredraft.core.machine import usable_cores
from foredraft.workbench.configuration import Configuration
from foredraft.workbench.report.blocks import Facts, counted


def provenance(configs: Mapping[str, Configuration], drafts: Sequence[str] = ()) -> Facts:
    """`drafts` names those that were measured, if they are not the configurations' own."""
    first = next(iter(configs.values()))
    cores = f"{usable_cores()} of {counted(os.cpu_count() or 1, 'CPU')} usable"
    facts = {
        "Model": first.checkpoint.name,
        "Weights": _by_configuration({name: each.weight_format for name, each in configs.items()}),
        "Draft": ", ".join(drafts)
        or _by_configuration(
            {name: ", ".join(each.drafters) or "none" for name, each in configs.items()}
        ),
        "Runtime": _by_configuration({name: each.runtime for name, each in configs.items()}),
        "Threads": _by_configuration({name: str(each.threads) for name, each in configs.items()}),
        "CPU": f"{processor()}; {cores}",
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Version": f"Foredraft {version('foredraft')}",
        "Date": date.today().isoformat(),
        "Command": shlex.join(["foredraft", *sys.argv[1:]]),
    }
    return Facts("Setup", facts)


def processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _by_configuration(values: Mapping[str, str]) -> str:
    """One value if all agree, or else each value with the configurations that have it."""
    names: dict[str, list[str]] = {}
    for name, value in values.items():
        names.setdefault(value, []).append(name)
    if len(names) == 1:
        return next(iter(names))
    return "; ".join(f"{value} ({', '.join(having)})" for value, having in names.items())
