"""These need fresh processes, since transformers remembers whether it found torch."""

import json
import os
import subprocess
import sys

import pytest
from gguf_files import random_llama, write

from foredraft import LLM

SCRIPT = """
import json, sys
from foredraft.cli import main
for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        main()
    except SystemExit as stopped:
        assert not stopped.code
    print(f"\\0{sys.modules.get('torch') is not None}\\0", end="")
"""
GENERATE = ["generate", "Hello", "--max-tokens", "6", "--json"]


def in_one_process(model, *commands):
    """Each command's stdout, whether torch had been imported after it, and all of stderr."""
    lines = [[*command, "--model", str(model)] for command in commands]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(lines)],
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    parts = done.stdout.decode().split("\0")
    return parts[:-1:2], [part == "True" for part in parts[1::2]], done.stderr.decode()


@pytest.fixture(scope="module")
def native(target, tmp_path_factory):
    """audit comes before bench, so that it is the first to import SciPy."""
    prompts = tmp_path_factory.mktemp("prompts") / "p.jsonl"
    prompts.write_text(json.dumps({"prompt": "a", "category": "Grüße"}))
    audit = ["audit", "--verify", "block", "--temperature", "1", "--limit", "1", "--samples", "100"]
    bench = ["bench", "--prompts", str(prompts), "--max-tokens", "2"]
    return in_one_process(target, GENERATE, audit, bench)


def test_a_native_model_needs_no_torch(native, llm):
    (out, _, _), imported, err = native
    assert imported == [False] * 3
    assert "It will run on torch" not in err
    assert json.loads(out)["token_ids"] == llm.generate("Hello", max_tokens=6).token_ids


def test_a_gguf_file_needs_no_torch_and_its_second_raw_run_no_transformers(tmp_path):
    file = write(tmp_path / "sha256-0f", *random_llama(experts=3, kinds=["q8_0"]))
    command = [sys.executable, "-X", "importtime", "-m", "foredraft", *GENERATE, "--raw"]
    first, second = (
        subprocess.run(
            [*command, "--model", file],
            env={**os.environ, "FOREDRAFT_CACHE": str(tmp_path / "cache")},
            capture_output=True,
            check=True,
        )
        for _ in range(2)
    )
    tokens = [json.loads(run.stdout)["token_ids"] for run in (first, second)]
    assert (len(tokens[0]), tokens[0]) == (6, tokens[1])
    assert b" torch.nn\n" not in first.stderr
    for module in (b" transformers\n", b" huggingface_hub.errors\n"):
        assert (module in first.stderr, module in second.stderr) == (True, False)


def test_the_audits_statistics_need_no_torch(native):
    (_, out, _), _, _ = native
    assert "100 sampled tokens" in out


def test_output_is_utf8_whatever_the_locale(native):
    (_, _, out), _, _ = native
    assert "Grüße" in out


def test_torch_is_imported_for_a_model_that_needs_it(checkpoint):
    folder = checkpoint(hidden_act="mish")
    (out,), imported, err = in_one_process(folder, GENERATE)
    assert (imported, err.count("It will run on torch")) == ([True], 1)
    expected = LLM(folder, threads=1).generate("Hello", max_tokens=6)
    assert json.loads(out)["token_ids"] == expected.token_ids
