"""Files that the first release wrote, with the commands below and the model in v1/model."""

import json
import shutil

import huggingface_hub
import pytest
import tiny
import torch
from released.surface import V1, fields, lost, recorded

MODEL, COMMIT = "foredraft-tests/tiny", "0" * 40  # A Hub id, since a folder's path would be stored.
COMMON = ["--model", MODEL, "--threads", "1"]
MEASURED = [*COMMON, "--prompts", "prompts.csv", "--max-tokens", "12", "--json"]
DISTILL = ["distill", *COMMON, "--prompts", "prompts.csv", "--max-tokens", "3", "--layers", "1"]
DISTILL += ["--out", "draft", "--device", "cpu", "--json"]
REPORTS = {
    "bench": ["bench", *MEASURED, "--draft", MODEL, "--gamma", "2", "--max-loss", "1"],
    "advise": ["advise", *MEASURED, "--draft", MODEL],
    "audit": ["audit", *MEASURED, "--draft", MODEL, "--gamma", "2"],
    "generate": ["generate", *COMMON, "Hi", "--draft", MODEL, "--gamma", "2", "--json"],
}


@pytest.fixture(autouse=True)
def _as_the_release_left_it(tmp_path, monkeypatch):
    repository = tmp_path / "hub" / f"models--{MODEL.replace('/', '--')}"
    snapshot = shutil.copytree(V1 / "model", repository / "snapshots" / COMMIT)
    tiny.byte_tokenizer().save_pretrained(snapshot)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "work"))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("command", REPORTS)
def test_a_commands_json_has_every_field_that_it_had(invoke, command):
    status, out, _ = invoke(*REPORTS[command])
    released, found = recorded(f"{command}.json"), json.loads(out)
    assert (status, found.get("version")) == (0, released.get("version"))
    assert lost(fields(released), fields(found)) == []


def test_a_skip_set_drafts_for_the_same_answer(invoke):
    drafting = ("--draft", "self:skip=skip.json", "--gamma", 2)
    result = json.loads(invoke("generate", *COMMON, "Hi", "--json", *drafting)[1])
    assert result["token_ids"] == recorded("generate.json")["token_ids"]
    assert result["stats"]["drafters"]["self:skip=skip.json"]["drafted"]


def test_a_distillation_resumes_with_its_answers_and_its_checkpoint(invoke):
    status, out, notes = invoke(*DISTILL, "--epochs", 2)
    released, report = recorded("draft/distill.json"), json.loads(out)
    assert status == 0
    assert "Resuming with 4 answers and 1 steps" in notes
    assert (report["origin"], report["answering"]) == (released["origin"], released["answering"])
    assert report["training"]["steps"] == 2
    assert lost(fields(released), fields(report)) == []
