import numpy as np
import pytest
import torch
from tiny import HEADS
from transformers import AutoModelForCausalLM

from foredraft import LLM
from foredraft.training.recipe import Recipe
from foredraft.training.teacher import Teacher

PROMPTS = ["Why?", "A prompt of more than one pass. " * 9]


@pytest.mark.parametrize(
    ("kind", "runtime", "temperature"),
    [("llama", "native", 0), ("llama", "torch", 0.8), ("t5", "native", 1.5)],
)
def test_soft_targets_hold_the_targets_answers_and_distributions(
    checkpoint, kind, runtime, temperature
):
    folder = checkpoint(kind, max_position_embeddings=512, eos_token_id=None)
    sampling = {"max_tokens": 5, "temperature": temperature, "seed": 3}
    llm = LLM(folder, draft="none", runtime=runtime, threads=1)
    teacher = Teacher(llm, Recipe(str(folder), "", sampling=sampling))
    oracle = HEADS.get(kind, AutoModelForCausalLM).from_pretrained(folder)
    prompts = [teacher.encode(prompt) for prompt in PROMPTS]

    for text, prompt, targets in zip(PROMPTS, prompts, teacher.answer(prompts, 0), strict=True):
        answer = targets.answer.tolist()
        assert answer == llm.generate(text, **sampling).token_ids
        ids = torch.tensor([[*prompt.tokens, *answer[:-1]]])
        with torch.no_grad():
            if prompt.source:
                logits = oracle(torch.tensor([prompt.source.tokens]), decoder_input_ids=ids).logits
            else:
                logits = oracle(ids).logits
        expected = (logits[0, -len(answer) :] / (temperature or 0.5)).softmax(-1).numpy()
        for found in (targets, teacher.score(prompt, answer)):
            picked = np.take_along_axis(expected, found.tokens, 1)
            np.testing.assert_allclose(found.probabilities, picked, atol=2e-3)
            np.testing.assert_allclose(picked, -np.sort(-expected)[:, :64], atol=2e-3)
