"""Scores that stay torch tensors, as on a GPU, give the answers that NumPy's do."""

import pytest
from runtimes.torch.modules import device_for

from foredraft import LLM
from foredraft.api.llm import runner_of, twin
from foredraft.core.contracts import chain
from foredraft.runtimes.torch import scores

PROMPT = "one two three, one two three, one two"
SAMPLED = {"temperature": 0.9, "seed": 5}
REQUESTS = {
    "greedy": {"temperature": 0},
    "top-k": {**SAMPLED, "top_k": 9},
    "filters": {**SAMPLED, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    "penalty": {"temperature": 0, "repetition_penalty": 1.4},
    "constraints": {**SAMPLED, "no_repeat_ngram_size": 2, "min_tokens": 14},
    "rejection": {**SAMPLED, "top_p": 0.9, "verify": "rejection", "gamma": 3},
}


def load(checkpoint, device):
    draft = ["lookup", "recycle", checkpoint(num_hidden_layers=1)]
    return LLM(checkpoint(), draft=draft, runtime="torch", draft_runtime="torch", device=device)


@pytest.fixture(scope="module")
def on_cpu(checkpoint):
    return load(checkpoint, "cpu")


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def device(request):
    return device_for(request.param)


@pytest.fixture(scope="module")
def on_device(checkpoint, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scores, "_HOST", None)
        return load(checkpoint, device)


@pytest.mark.parametrize("options", REQUESTS.values(), ids=REQUESTS)
def test_answer_is_the_same_with_scores_on_a_device(
    checkpoint, on_cpu, on_device, device, options, monkeypatch
):
    # Under rejection a seed's tokens depend on the drafter, which timing would pick.
    options = {**options, "max_tokens": 16}
    if "verify" in options:
        options["draft"] = checkpoint(num_hidden_layers=1)
    reference = options if "verify" in options else {**options, "draft": "none"}
    expected = on_cpu.generate(PROMPT, **reference).token_ids

    monkeypatch.setattr(scores, "_HOST", None)
    llm = twin(on_device)
    model = runner_of(llm).target
    assert model.forward([chain(model.open(), [1], 1)]).device.type == device
    assert llm.generate(PROMPT, **options).token_ids == expected
    result = llm.generate(PROMPT, **{**options, "gamma": 3})
    assert result.token_ids == expected
    assert result.stats.drafted
