"""Prints the packages that `scripts/test gpu` needs and that this Python lacks."""

import re
import tomllib
from importlib.metadata import distributions
from pathlib import Path


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
project = settings["project"]
needed = [*project["dependencies"], *project["optional-dependencies"]["torch"]]
needed += [each for each in settings["build-system"]["requires"] if name_of(each) == "nanobind"]
needed += ["hypothesis", "pytest"]
installed = {name_of(each.name or "") for each in distributions()}
print(*(f"'{each}'" for each in needed if name_of(each) not in installed), end="")
