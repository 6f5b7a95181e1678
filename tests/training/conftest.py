import json

import pytest
import torch


@pytest.fixture(autouse=True)
def _threads_as_found():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def prompts(tmp_path):
    """Twenty-four are trained on, and six held out."""
    path = tmp_path / "prompts.txt"
    path.write_text("".join(f"{n} times {n % 7} is\n" for n in range(30)))
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "draft"


@pytest.fixture
def command(checkpoint, prompts, out):
    """The arguments of a small run. None leaves an option out, and True is a bare flag."""

    def command(**changes):
        options = {
            "model": checkpoint(eos_token_id=None),
            "draft": checkpoint(seed=1, eos_token_id=None),
            "prompts": prompts,
            "out": out,
            **{"max_tokens": 6, "epochs": 1, "threads": 1, "device": "cpu", "json": True},
            **changes,
        }
        flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
        return [
            "distill",
            *(f if v is True else f"{f}={v}" for f, v in flags.items() if v is not None),
        ]

    return command


@pytest.fixture
def run(invoke, command):
    """Gives the exit status, the report or else stdout, and stderr."""

    def run(**changes):
        status, printed, notes = invoke(*command(**changes))
        return status, json.loads(printed) if printed[:1] == "{" else printed, notes

    return run
