"""benchmarks/traces.py and replay.py, from a fake model to a simulated speed."""

import json
from pathlib import Path

import pytest
from fakes import FakeModel, hashed, plain

from foredraft.control.policy import DraftPolicy


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import replay
    import traces

    return traces, replay


def test_a_replay_is_repeatable_and_gains_only_from_a_useful_draft_model(scripts, tmp_path):
    traces, replay = scripts
    model, prompt = FakeModel(hashed(200, spread=10)), [1, 2, 3]
    models, answer = {traces.TARGET: model, "sibling": model}, plain(model.logits, prompt, 60)
    recorded = [replay.Recorded(traces.record(models, prompt, answer, 0))]
    seconds = [max(1, size / 8) / 10 for size in traces.BATCH_SIZES]
    costs = {traces.TARGET: seconds, "small": [s / 20 for s in seconds], replay.SELF: seconds}
    (path := tmp_path / "costs.json").write_text(json.dumps(costs))
    curves = replay.machines(path, path)["dense"]

    def speed(policy, useless_share=0):
        workload = replay.Workload(("sibling",), model_free=False, useless_share=useless_share)
        return replay.Replay(recorded, curves, workload, policy).tokens_per_second()

    base = speed(None)
    assert base == pytest.approx(10, rel=0.15)
    assert speed(DraftPolicy) == speed(DraftPolicy) > 2 * base
    assert 0.9 * base < speed(DraftPolicy, useless_share=1) < 1.05 * base
