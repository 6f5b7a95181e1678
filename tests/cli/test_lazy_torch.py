"""These need fresh processes, since transformers remembers whether it found torch."""

import json
import subprocess
import sys

import pytest

from foredraft import LLM

COMMAND = """
import atexit, sys
from foredraft.cli import main
atexit.register(lambda: print("torch:", sys.modules.get("torch") is not None, file=sys.stderr))
main()
"""


@pytest.mark.parametrize(("activation", "needs_torch"), [("silu", False), ("mish", True)])
def test_the_command_imports_torch_only_for_a_model_that_needs_it(
    checkpoint, activation, needs_torch
):
    folder = checkpoint(hidden_act=activation)
    arguments = ["generate", "Hello", "--model", str(folder), "--max-tokens", "6", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, *arguments], capture_output=True, text=True, check=True
    )
    assert f"torch: {needs_torch}" in done.stderr
    assert done.stderr.count("It will run on torch") == needs_torch
    expected = LLM(folder, threads=1).generate("Hello", max_tokens=6)
    assert json.loads(done.stdout)["token_ids"] == expected.token_ids
