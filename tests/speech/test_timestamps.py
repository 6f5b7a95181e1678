from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import WhisperTimeStampLogitsProcessor

from foredraft.speech.timestamps import Timestamps

END, OFF, SIZE, PROMPT = 20, 25, 60, [21, 22, 23]
TIMESTAMPS = Timestamps(END, OFF, max_initial_index=5)


@pytest.mark.parametrize("latest", [5, None])
def test_the_constraint_bans_what_transformers_bans(latest):
    config = SimpleNamespace(
        no_timestamps_token_id=OFF, eos_token_id=END, max_initial_timestamp_index=latest
    )
    oracle = WhisperTimeStampLogitsProcessor(config, len(PROMPT))
    constraint, random = (
        Timestamps(END, OFF, latest).constraint(len(PROMPT)),
        np.random.default_rng(0),
    )
    for _ in range(40):
        text = list(PROMPT)
        while text[-1] != END and len(text) < 20:
            scores = (random.normal(size=SIZE) * 3).astype(np.float32)
            expected = oracle(torch.tensor([text]), torch.tensor(scores)[None])[0].numpy()
            constraint(scores, text)
            np.testing.assert_array_equal(scores, expected)
            text.append(int(scores.argmax()))


@pytest.mark.parametrize("size", [10, SIZE])
def test_the_constraint_takes_a_draft_that_scores_only_words(size):
    scores = np.full(size, -np.inf, np.float32)
    scores[:10] = 1
    TIMESTAMPS.constraint(len(PROMPT))(scores, [*PROMPT, 26, 3])
    assert (scores[:10] == 1).all()


def test_tokens_fall_into_phrases():
    phrases = TIMESTAMPS.phrases([26, 1, 2, 36, 41, 3, 22, 51, 51, 4])
    assert [(p.start, p.end, p.words) for p in phrases] == [
        (0, 0.2, [1, 2]),
        (0.3, 0.5, [3]),
        (0.5, None, [4]),
    ]
