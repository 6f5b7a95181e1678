"""A drafter of the user's own can read the target's hidden states."""

import numpy as np
import pytest
import torch
import transformers

from foredraft import LLM, ForedraftError
from foredraft.core.contracts import PREFILL_CHUNK
from foredraft.parts import ROOT, Draft, Guess, Stateless, decode


def reading(wanted, calls, answer=()):
    """It drafts a wrong token, and then two of the answer, so the accepted path has a gap."""

    class Reader:
        layers = wanted

        def __init__(self, text):
            self._text, self._start = text, len(text)

        def propose(self, budget):
            right = answer[len(self._text) - self._start :][:2]
            wrong = Guess((right[0] + 1) % 256)
            return Draft([wrong, *(Guess(t, n or ROOT) for n, t in enumerate(right))])

        def observe(self, draft, verdict, logits):
            pass

        def observe_hidden(self, start, tokens, hidden):
            calls.append((start, list(tokens), hidden))

    return Reader


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_they_match_transformers_in_prefill_and_along_the_accepted_path(checkpoint, runtime):
    target = checkpoint("llama", eos_token_id=None, max_position_embeddings=512)
    llm, calls = LLM(target, runtime=runtime, threads=1, prefix_cache_mb=0), []
    prompt = [i % 251 for i in range(PREFILL_CHUNK + 9)]
    answer = llm.generate(prompt, max_tokens=10, draft="none").token_ids
    drafter = reading(["embedding", "layers.0", "norm"], calls, answer)
    assert llm.generate(prompt, max_tokens=10, draft=drafter).token_ids == answer

    text = prompt + answer[:-1]
    assert [len(tokens) for _, tokens, _ in calls] == [PREFILL_CHUNK, 9, 3, 3, 3]
    assert all(text[start : start + len(tokens)] == tokens for start, tokens, _ in calls)
    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([text]), output_hidden_states=True).hidden_states
    for layer, index in {"embedding": 0, "layers.0": 1, "norm": -1}.items():
        ours = np.concatenate([hidden[layer] for *_, hidden in calls])
        np.testing.assert_allclose(ours, expected[index][0], atol=1e-3)


def test_after_prefix_reuse_it_starts_at_the_first_token_that_is_computed(llm):
    prompt, calls = list(range(40, 80)), []
    llm.generate(prompt, max_tokens=1, draft="none")
    llm.generate([*prompt, 1, 2], max_tokens=1, draft=reading([], calls))
    assert calls == [(40, [1, 2], {})]


@pytest.mark.parametrize("layers", [["layers.99"], "norm", [0]])
def test_an_unknown_layer_is_refused_with_the_known_ones(llm, layers):
    with pytest.raises(ForedraftError, match=r"embedding, layers\.0 to layers\.\d+, and norm"):
        llm.generate([1, 2], max_tokens=4, draft=reading(layers, []))


def test_a_model_without_hidden_states_says_so():
    model = Stateless(lambda texts: [[0.0, 1.0]] * len(texts), 2)
    with pytest.raises(ForedraftError, match="hidden states of none"):
        decode(model, [0], max_tokens=4, draft=reading(["norm"], []))
