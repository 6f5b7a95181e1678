from types import SimpleNamespace

import huggingface_hub
import pytest

from foredraft import LLM, ForedraftError
from foredraft.api.llm import runner_of
from foredraft.loading.auto import other_family, self_draft_pays, sibling_of
from foredraft.runtimes.native.loader import NativeLoader

GB = 10**9


@pytest.fixture(autouse=True)
def unreachable_hub(monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)


@pytest.fixture
def machine(monkeypatch):
    """Tiny models claim the sizes of real ones, and use up the free memory as they are loaded."""
    state = SimpleNamespace(free=100 * GB, sibling=None, other=None, loads=0)
    sizes = {"stored": 4 * GB, "int8": 2 * GB, "int4": GB}
    init, load = NativeLoader.__init__, NativeLoader.load

    def inflated(self, checkpoint, weights, *arguments, **options):
        init(self, checkpoint, weights, *arguments, **options)
        self.bytes = self.pass_bytes = (
            GB // 5 if checkpoint.name == state.sibling else sizes[weights]
        )

    def loading(self, *arguments, **options):
        state.free, state.loads = state.free - self.bytes, state.loads + 1
        return load(self, *arguments, **options)

    monkeypatch.setattr(NativeLoader, "__init__", inflated)
    monkeypatch.setattr(NativeLoader, "load", loading)
    monkeypatch.setattr("foredraft.core.machine.free_memory", lambda: state.free)
    monkeypatch.setattr("foredraft.loading.models.other_family", lambda *arguments: state.other)
    monkeypatch.setattr("foredraft.loading.auto.sibling_of", lambda *arguments: state.sibling)
    return state


def drafters(llm):
    return set(llm.generate("Hello", max_tokens=12, gamma=2).stats.drafters)


@pytest.mark.parametrize(
    ("kind", "vocabulary", "chat", "size", "sibling"),
    [
        ("llama", 49152, True, 3.4, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("llama", 49152, False, 3.4, "HuggingFaceTB/SmolLM2-135M"),
        ("llama", 49152, True, 0.27, None),
        ("llama", 128256, True, 16, "meta-llama/Llama-3.2-1B-Instruct"),
        ("llama", 128256, True, 2.5, None),
        ("qwen2", 152064, True, 15, "Qwen/Qwen2.5-0.5B-Instruct"),
        ("gemma", 256000, True, 17, "google/gemma-2b-it"),
        ("llama", 32000, True, 14, None),
        ("gpt2", 50257, False, 3.1, "distilbert/distilgpt2"),
    ],
)
def test_a_sibling_is_of_the_same_family_and_far_smaller(kind, vocabulary, chat, size, sibling):
    target = SimpleNamespace(
        config=SimpleNamespace(model_type=kind, vocab_size=vocabulary),
        tokenizer=SimpleNamespace(has_chat_template=chat),
    )
    assert sibling_of(target, int(size * GB)) == sibling


@pytest.mark.parametrize(
    ("kind", "model_type", "gigabytes", "share", "pays"),
    [
        ("text", "llama", 3.4, 0.3, True),
        ("text", "llama", 0.7, 0.3, False),
        ("text", "llama", 1.7, 0.55, False),
        ("text-to-text", "bart", 0.7, 0.3, True),
        ("text-to-text", "bart", 0.4, 0.3, False),
        ("text-to-text", "t5", 0.06, 0.55, True),
        ("text-to-text", "t5", 0.06, 1.1, False),
        ("speech", "whisper", 0.7, 0.3, False),
    ],
)
def test_a_self_draft_needs_a_large_target_and_a_far_smaller_copy(
    kind, model_type, gigabytes, share, pays
):
    target = SimpleNamespace(kind=kind, config=SimpleNamespace(model_type=model_type))
    assert self_draft_pays(target, int(gigabytes * GB), int(share * gigabytes * GB)) == pays


def test_auto_gives_a_small_model_only_the_model_free_drafters(llm):
    assert drafters(llm) == {"lookup", "recycle"}


def test_auto_drafts_with_the_sibling_and_says_so(machine, target, checkpoint, caplog):
    machine.sibling = str(checkpoint("llama", seed=1))
    with caplog.at_level("INFO", "foredraft"):
        assert drafters(LLM(target, threads=1)) >= {"lookup", "recycle", machine.sibling}
    assert machine.sibling in caplog.text
    assert "MB" in caplog.text


def test_auto_drafts_for_itself_when_the_sibling_cannot_be_fetched(machine, target, caplog):
    machine.sibling = "family/small"
    assert drafters(LLM(target, threads=1)) == {"lookup", "recycle", "self:int4"}
    assert caplog.text.count("without the draft family/small") == 1


@pytest.mark.parametrize(
    ("draft", "subdraft"), [("auto", "auto"), ("auto", "self:int4"), ("self:int4", "auto")]
)
def test_auto_never_makes_a_model_its_own_subdraft(machine, target, draft, subdraft):
    llm = LLM(target, draft=draft, subdraft=subdraft, threads=1)
    assert drafters(llm) == {"lookup", "recycle", "self:int4"}
    assert machine.loads == 2


def test_auto_adds_no_self_draft_to_a_target_that_is_nearly_as_small(machine, target):
    assert drafters(LLM(target, weights="int8", threads=1)) == {"lookup", "recycle"}


@pytest.mark.parametrize(
    ("kind", "chat", "gigabytes", "draft"),
    [
        ("text", True, 1.9, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("text", False, 1.9, "HuggingFaceTB/SmolLM2-135M"),
        ("text", True, 0.8, None),
        ("speech", False, 3, None),
    ],
)
def test_another_family_drafts_only_for_a_large_text_model(kind, chat, gigabytes, draft):
    target = SimpleNamespace(kind=kind, tokenizer=SimpleNamespace(has_chat_template=chat))
    assert other_family(target, int(gigabytes * GB)) == draft


def test_auto_takes_another_family_last_and_never_into_a_lossy_answer(machine, target, checkpoint):
    machine.other = str(checkpoint("gpt2", seed=1))
    assert machine.other not in drafters(LLM(target, threads=1))
    llm = LLM(target, weights="int8", threads=1)
    assert drafters(llm) == {"lookup", "recycle", machine.other}
    lossy = llm.generate("Hello", max_tokens=12, verify="bild")
    assert machine.other not in lossy.stats.drafters


@pytest.mark.parametrize(
    ("weights", "expected"),
    [("stored", "int8"), ("int8", "int8"), ("int5", "int4"), ("int4", "int4")],
)
def test_a_draft_model_has_four_bits_where_its_target_has_under_eight(
    checkpoint, weights, expected
):
    wide = {"hidden_size": 256, "intermediate_size": 512}
    target, draft = (str(checkpoint("llama", seed=seed, **wide)) for seed in (0, 1))
    models = runner_of(LLM(target, weights=weights, draft=draft, threads=1)).models
    alone = runner_of(LLM(draft, weights=expected, draft="none", threads=1))
    assert models.drafts[draft].weight_bytes == alone.target.weight_bytes


def test_auto_goes_without_a_self_draft_that_does_not_fit(machine, target, caplog):
    machine.free = 4.8 * GB
    assert drafters(LLM(target, threads=1)) == {"lookup", "recycle"}
    assert "memory" in caplog.text


@pytest.mark.parametrize(
    ("free", "draft", "message"),
    [(4.8, "self:int4", r"self:int4 needs 5\.\d+ GB"), (3, "auto", r"needs 4\.\d+ GB.*int8")],
)
def test_too_little_memory_is_reported_before_loading(machine, target, free, draft, message):
    machine.free = free * GB
    with pytest.raises(ForedraftError, match=message):
        LLM(target, draft=draft, threads=1)
    assert machine.loads == 0


def test_a_request_for_a_draft_that_does_not_fit_leaves_the_model_usable(machine, target):
    machine.free = 4.8 * GB
    llm = LLM(target, draft="lookup", threads=1)
    with pytest.raises(ForedraftError, match=r"self:int8 needs 2\.\d+ GB"):
        llm.generate("Hello", draft="self:int8")
    assert drafters(llm) == {"lookup"}


@pytest.mark.parametrize("option", ["draft", "subdraft"])
@pytest.mark.parametrize("name", ["lokup", "self:int3", ""])
def test_an_unknown_drafter_lists_the_valid_ones(llm, option, name):
    with pytest.raises(ForedraftError, match="auto, none, lookup, recycle, self:int4, self:int8"):
        llm.generate("Hello", **{option: name})
