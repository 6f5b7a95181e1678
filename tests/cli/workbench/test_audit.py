import json

import pytest

from foredraft.workbench.audit import Audit


def test_an_exact_rule_passes_and_a_long_prompt_is_skipped(run, model, prompts):
    arguments = ("--prompts", prompts, "--draft", model, "--gamma", 3, "--max-tokens", 12)
    status, out, _ = run("audit", "--json", *arguments)
    found = json.loads(out)
    assert (status, found["passed"], found["matched"], len(found["skipped"])) == (0, True, 2, 1)
    assert found["accepted"] > 0


def test_a_lossy_rule_exits_with_1_and_shows_the_first_difference(run, checkpoint, prompts):
    lossy = ("--draft", checkpoint(seed=1), "--verify", "lenient", "--lenience", 1e-9, "--gamma", 3)
    status, out, _ = run("audit", "--prompts", prompts, "--max-tokens", 12, *lossy)
    assert status == 1
    assert "p.csv, line 2, new token 2" in out
    assert "logit margin" in out


def test_a_sampled_rule_states_the_power_of_its_test(run, model):
    sampled = ("--draft", model, "--gamma", 2, "--verify", "rejection", "--temperature", 1)
    status, out, _ = run("audit", "--limit", 1, "--max-tokens", 50, "--samples", 100, *sampled)
    assert status == 0
    assert "100 sampled tokens" in out
    assert "caught 90% of the time" in " ".join(out.split())


def test_it_says_when_no_token_was_drafted(run):
    assert "proves nothing" in run("audit", "--limit", 1, "--max-tokens", 1)[1]


@pytest.mark.usefixtures("unloaded")
def test_plain_decoding_cannot_be_audited(run):
    status, _, err = run("audit", "--draft", "none")
    assert status == 2
    assert "nothing to audit" in err


def test_an_audit_that_is_cut_short_does_not_pass(run, monkeypatch):
    def interrupted(*given):
        raise KeyboardInterrupt

    monkeypatch.setattr(Audit, "_sample", interrupted)
    sampled = ("--verify", "block", "--temperature", 1, "--limit", 1, "--max-tokens", 4)
    status, out, _ = run("audit", "--json", *sampled)
    assert (status, json.loads(out)["passed"], json.loads(out)["matched"]) == (130, False, 1)
