"""The oracle is the same call of generate() without Foredraft."""

import gc
import weakref
from functools import cache

import pytest
import torch
import transformers
from runtimes.torch.modules import END, PAD, build, passes_of, shared, text
from transformers import LogitsProcessorList, StoppingCriteriaList

from foredraft import ForedraftError, accelerate

LONG = {"min_new_tokens": 14, "max_new_tokens": 14}
DETAILED = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def batch(*lengths, side="left"):
    rows = [torch.tensor(text(length, seed)) for seed, length in enumerate(lengths)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, PAD, side)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def inputs_for(kind, *lengths):
    return batch(*lengths, side="right" if kind in ("t5", "bart") else "left")


def both(model, method, **options):
    outputs = []
    for custom in ({"custom_generate": method}, {}):
        torch.manual_seed(3)
        outputs.append(model.generate(**options, **custom))
    return outputs


def logged(caplog):
    return [record.message for record in caplog.records if record.name == "foredraft"]


def noisy_twin(kind):
    """A draft that is often right, and often wrong."""
    draft, random = build(kind), torch.Generator().manual_seed(0)
    for weight in draft.parameters():
        weight.data *= 1 + 0.04 * torch.randn(weight.shape, generator=random)
    return draft


@cache
def merged_drafters(kind):
    return accelerate([noisy_twin(kind), "lookup", "recycle"], gamma=3)


@cache
def perfect_drafter(kind, gamma):
    """Only for `shared(kind)`, so that neither model is probed again."""
    return accelerate(build(kind), gamma=gamma)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "bloom", "t5", "bart"])
@pytest.mark.parametrize("lengths", [[12], [12, 5, 9]], ids=["alone", "padded"])
def test_tokens_scores_and_logits_are_those_of_transformers(kind, lengths, caplog):
    method, inputs = merged_drafters(kind), inputs_for(kind, *lengths)
    ours, theirs = both(shared(kind), method, **inputs, **LONG, **DETAILED, repetition_penalty=1.3)
    assert type(ours) is type(theirs)
    assert ours.keys() == theirs.keys()
    assert torch.equal(ours.sequences, theirs.sequences)
    for name in ("scores", "logits"):
        torch.testing.assert_close(ours[name], theirs[name], atol=2e-3, rtol=1e-3)
    assert not logged(caplog)


@pytest.mark.parametrize("kind", ["llama", "t5", "bart"])
def test_accepted_draft_tokens_save_passes_for_a_whole_batch(kind):
    model, method = build(kind), accelerate(build(kind), gamma=3)
    options = {**inputs_for(kind, 12, 5), "max_new_tokens": 13, "eos_token_id": None}
    expected = model.generate(**options)
    model.generate(**options, custom_generate=method)
    passes = passes_of(model)
    assert torch.equal(model.generate(**options, custom_generate=method), expected)
    assert passes.count == 1 + 12 // 4


@pytest.mark.parametrize("lengths", [[12], [12, 5]], ids=["alone", "padded"])
def test_seed_gives_the_tokens_of_transformers(lengths):
    def sampled(**custom):
        torch.manual_seed(3)
        sampling = {"do_sample": True, "temperature": 0.3, "top_k": 4, "max_new_tokens": 36}
        return shared().generate(**batch(*lengths), **sampling, **custom)

    expected = sampled()
    for draft in ("auto", "none", "lookup", "recycle"):
        assert torch.equal(sampled(custom_generate=accelerate(draft)), expected), draft


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_several_samples_of_each_prompt(kind):
    options = {"do_sample": True, "top_k": 2, "num_return_sequences": 2, **LONG}
    method = perfect_drafter(kind, 4)
    assert torch.equal(*both(shared(kind), method, **inputs_for(kind, 8, 5), **options))


def test_draft_may_be_a_folder_and_run_natively(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    method = accelerate(checkpoint(), gamma=3, subdraft="lookup")
    passes = passes_of(model)
    assert torch.equal(*both(model, method, **batch(9), min_new_tokens=60, max_new_tokens=60))
    assert passes.count < 60 + 50


def test_whisper_drafts_from_the_spectrogram_that_the_caller_gave(checkpoint, caplog):
    load = transformers.AutoModelForSpeechSeq2Seq.from_pretrained
    model, draft = load(checkpoint("whisper")), load(checkpoint("whisper"))
    draft.get_encoder().layer_norm.bias.data += 1e-6  # So that it runs its own encoder.
    shape = 2, model.config.num_mel_bins, 2 * model.config.max_source_positions
    features = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    encoded = []
    draft.get_encoder().register_forward_pre_hook(lambda _, inputs: encoded.append(inputs[0]))
    options = {"input_features": features, "max_new_tokens": 10}
    assert torch.equal(*both(model, accelerate(draft, gamma=3), **options))
    assert torch.equal(torch.cat(encoded[:2]), features)
    assert not logged(caplog)


def test_encoder_outputs_may_replace_the_encoders_input(caplog):
    model = shared("t5")
    encoded = model.get_encoder()(batch(7)["input_ids"])
    method = accelerate([build("t5"), "recycle"], gamma=2)
    assert torch.equal(*both(model, method, encoder_outputs=encoded, **LONG))
    assert not logged(caplog)


def test_processors_criteria_and_streamer_see_what_transformers_shows_them():
    def recorded(**custom):
        seen = []

        def processor(ids, scores):  # It keeps state, and treats each row in its own way.
            seen.append(("processor", ids.tolist()))
            scores[range(3), [len(seen) % 64, 5, 6]] = -torch.inf
            return scores

        def criterion(ids, scores):
            seen.append(("criterion", ids.tolist()))
            return torch.tensor([14, 19, 24]) <= ids.shape[1]

        class Streamer:
            def put(self, tokens):
                seen.append(("put", tokens.tolist()))

            def end(self):
                seen.append("end")

        output = shared().generate(
            **batch(12, 5, 9),
            **LONG,
            logits_processor=LogitsProcessorList([processor]),
            stopping_criteria=StoppingCriteriaList([criterion]),
            streamer=Streamer(),
            **custom,
        )
        return seen, output.tolist()

    assert recorded(custom_generate=perfect_drafter("llama", 4)) == recorded()


@pytest.fixture(scope="module")
def end_tokens():
    """The first sequence's third new token, and the second's twelfth."""
    free = shared().generate(**batch(12, 5), **LONG)[:, 12:]
    return [END, int(free[0, 2]), int(free[1, 11])]


@pytest.mark.parametrize("most", [1, 2, 4, 5, 30])
def test_sequences_end_inside_accepted_draft_tokens_and_are_padded(end_tokens, most):
    model, inputs = shared(), batch(12, 5)
    options = {"eos_token_id": end_tokens, "max_new_tokens": most, **DETAILED}
    ours, theirs = both(model, perfect_drafter("llama", 4), **inputs, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_returned_cache_can_be_continued(kind):
    model, inputs = shared(kind), batch(12, 5)
    expected = model.generate(**inputs, min_new_tokens=20, max_new_tokens=20)
    options = {"min_new_tokens": 10, "max_new_tokens": 10}
    method = perfect_drafter(kind, 4)
    half = model.generate(**inputs, **options, **DETAILED, custom_generate=method)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
    whole = model.generate(half.sequences, attention_mask=mask, cache=half.cache, **options)
    assert torch.equal(whole, expected)


HANDED_BACK = {
    "beam search": lambda: {**batch(9, 4), "num_beams": 2},
    "assisted generation": lambda: {**batch(9), "assistant_model": shared(seed=1)},
    "hidden states": lambda: {**batch(9), "output_hidden_states": True},
    "inputs_embeds": lambda: {"inputs_embeds": torch.arange(96.0).sin().view(1, 3, 32)},
    "cache of its own": lambda: {**batch(9), "cache": transformers.DynamicCache()},
    "static cache": lambda: {**batch(9), "cache_implementation": "static"},
    "not all on the left": lambda: batch(9, 4, side="right"),
    "position ids": lambda: {**batch(9), "position_ids": 2 * torch.arange(9)[None]},
    "context": lambda: batch(127),
}


@pytest.mark.parametrize("reason", HANDED_BACK)
def test_what_cannot_be_speculated_on_is_handed_back_with_one_reason(reason, caplog):
    model, method = build(), accelerate("lookup")
    options = {"max_new_tokens": 4, "return_dict_in_generate": True}
    expected = model.generate(**HANDED_BACK[reason](), **options)
    for _ in range(2):
        output = model.generate(**HANDED_BACK[reason](), **options, custom_generate=method)
        assert output.keys() == expected.keys()
        assert torch.equal(output.sequences, expected.sequences)
    [message] = logged(caplog)
    assert reason in message


@pytest.mark.parametrize(
    ("kind", "training", "reason"),
    [
        ("mamba", False, "cannot be rolled back"),
        ("gpt2", True, "training"),
        ("phi3+longrope", False, "positions change"),
    ],
)
def test_model_that_cannot_be_speculated_on_is_handed_back(kind, training, reason, caplog):
    model, method = build(kind).train(training), accelerate("lookup")
    assert torch.equal(*both(model, method, **batch(9), **LONG))
    [message] = logged(caplog)
    assert reason in message


def test_streamer_gets_its_tokens_and_is_ended_when_a_call_is_handed_back():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append("end")

    options = {"streamer": (streamer := Streamer()), "cache_implementation": "static", **LONG}
    build().generate(**batch(9), **options, custom_generate=accelerate("lookup"))
    assert (len(streamer), streamer[-1]) == (1 + 14 + 1, "end")


def test_method_does_not_keep_the_model_alive():
    model, method = build(), accelerate(build(seed=1))
    model.generate(**batch(9), **LONG, custom_generate=method)
    weights = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weights() is None


def test_model_may_be_cast_between_calls():
    model, method = build(), accelerate(build(), gamma=3)
    model.generate(**batch(9), **LONG, custom_generate=method)
    with torch.inference_mode():
        assert torch.equal(*both(model.double(), method, **batch(9), **LONG))


@pytest.mark.parametrize(
    "options", [{"gamma": -1}, {"draft": 3}, {"draft": "lookup", "subdraft": "recycle"}]
)
def test_bad_option_is_refused_at_once(options):
    with pytest.raises(ForedraftError):
        accelerate(**options)
