"""The configurations of one run of bench, from --compare and --sweep."""

import itertools
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import typer
from typer.main import get_command

from foredraft.cli.measuring import benchmark_options
from foredraft.cli.options import SharedOptions, with_shared_options
from foredraft.core.errors import InputError, gist, shown

if TYPE_CHECKING:
    from foredraft.workbench.configuration import Configuration

MAX_CONFIGURATIONS = 64


def configurations(
    base: SharedOptions, compare: Sequence[str], sweep: Sequence[str]
) -> dict[str, SharedOptions]:
    """By name. The command's own options come first, and the others start from them."""
    axes = [_axis(text) for text in sweep]
    if len(compare) + math.prod(map(len, axes)) * bool(axes) > MAX_CONFIGURATIONS:
        raise InputError(f"That is more than {MAX_CONFIGURATIONS} configurations. Give fewer.")
    grid = [[word for flag in flags for word in flag] for flags in itertools.product(*axes)]
    found = {"speculative": base}
    for words in [*map(_words, compare), *filter(None, grid)]:
        name = " ".join(word.removeprefix("--").replace("=", " ", 1) for word in words)
        found[name] = _parsed(base, words)
    for each in found.values():
        benchmark_options(each)
    return found


def load(configurations: Mapping[str, SharedOptions], raw: bool) -> "dict[str, Configuration]":
    """Configurations that differ only in request options share a loaded model."""
    from foredraft.options.checks import RequestOptions
    from foredraft.workbench.configuration import Configuration

    defaults = {
        k: v for k, v in vars(SharedOptions()).items() if k in RequestOptions.__annotations__
    }
    setups = {name: replace(each, **defaults) for name, each in configurations.items()}
    loaded: dict[str, Configuration] = {}
    for name, setup in setups.items():
        if name not in loaded:
            alike = {n: configurations[n] for n, other in setups.items() if other == setup}
            llm = _loader(setup, list(alike.values())).load()
            for other, each in alike.items():
                given = {key: value for key, value in vars(each).items() if value is not None}
                loaded[other] = Configuration(llm, benchmark_options(each), raw, given).twin()
                loaded[other].load_drafts()
    return {name: loaded[name] for name in configurations}


def load_with_plain(
    configurations: Mapping[str, SharedOptions], raw: bool
) -> "dict[str, Configuration]":
    """Plain decoding comes first. It keeps the threads that an overlapped draft would take."""
    from foredraft.options.method import RULE_OF

    first, base = next(iter(configurations.items()))
    off: dict[str, Any] = dict.fromkeys(("subdraft", *RULE_OF))
    plain = replace(base, draft=["none"], gamma="auto", verify="match", overlap=False, **off)
    loaded = load({**configurations, "plain": plain}, raw)
    return {
        "plain": loaded.pop("plain").with_options(beams=loaded[first].beams).plain(),
        **loaded,
    }


def _loader(setup: SharedOptions, alike: Sequence[SharedOptions]) -> SharedOptions:
    """Names every draft, so that an unavailable one is refused before any weights are read."""
    drafts = {name: None for each in alike for name in each.draft or ["auto"] if name != "none"}
    if drafts.keys() <= set(alike[0].draft or ["auto"]):
        return alike[0]
    return replace(setup, draft=list(drafts))


def _axis(text: str) -> list[list[str]]:
    name, _, values = text.partition("=")
    if not (name.strip() and all(value.strip() for value in values.split(","))):
        raise InputError(f"--sweep takes an option and values, as in gamma=2,4, not {shown(text)}.")
    flag = "--" + name.strip().lstrip("-").replace("_", "-")
    return [[flag, value.strip()] for value in values.split(",")]


def _words(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--compare {shown(text)}: {gist(error)}. Check its quotes.") from error
    if not words or not words[0].startswith("--"):
        raise InputError(
            f'--compare takes options, as in "--draft lookup --gamma 4", not {shown(text)}.'
        )
    return words


def _parsed(base: SharedOptions, words: list[str]) -> SharedOptions:
    """A new --draft drops the inherited --subdraft, and a new --verify the rule's settings."""
    from foredraft.options.method import RULE_OF

    found: list[SharedOptions] = []

    def configuration(shared: SharedOptions) -> None:
        found.append(shared)

    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(with_shared_options(configuration))
    inherited = {key: value for key, value in vars(base).items() if value is not None}
    flags = {word.partition("=")[0] for word in words}
    for flag, dependents in {"--draft": ["subdraft"], "--verify": list(RULE_OF)}.items():
        for name in dependents if flag in flags else ():
            inherited.pop(name, None)
    get_command(app).main(list(words), "--compare", standalone_mode=False, default_map=inherited)
    return found[0]
