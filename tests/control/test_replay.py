"""benchmarks/traces.py and replay.py, from a tiny model to a simulated speed."""

import json
from pathlib import Path

import pytest

from foredraft import LLM
from foredraft.api.llm import runner_of
from foredraft.control.policy import DraftPolicy


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import replay
    import traces

    return traces, replay


def test_a_replay_is_repeatable_and_gains_only_from_a_useful_draft_model(scripts, target, tmp_path):
    traces, replay = scripts
    llm = LLM(target, draft="self:int8", threads=1)
    runner, prompt = runner_of(llm), [1, 2, 3]
    models = {traces.TARGET: runner.target, "sibling": runner.target}
    answer = llm.generate(prompt, max_tokens=60).token_ids
    recorded = [replay.Recorded(traces.record(models, prompt, answer, 0))]
    seconds = [max(1, size / 8) / 10 for size in traces.BATCH_SIZES]
    costs = {traces.TARGET: seconds, "small": [s / 20 for s in seconds], replay.SELF: seconds}
    (path := tmp_path / "costs.json").write_text(json.dumps(costs))
    curves = replay.machines(path, path)["dense"]

    def speed(policy, useless_share=0):
        workload = replay.Workload(("sibling",), model_free=False, useless_share=useless_share)
        return replay.Replay(recorded, curves, workload, policy).tokens_per_second()

    plain = speed(None)
    assert plain == pytest.approx(10, rel=0.15)
    assert speed(DraftPolicy) == speed(DraftPolicy) > 1.3 * plain
    assert 0.9 * plain < speed(DraftPolicy, useless_share=1) < 1.05 * plain
