import threading

import pytest
from server.hosting import hosted, until

from foredraft.api.llm import runner_of
from foredraft.runtimes.native.model import NativeModel
from foredraft.server.models import ServedModel
from foredraft.warm_up import idle
from foredraft.warm_up.building import missing_tokens


@pytest.fixture(autouse=True)
def _soon_idle(monkeypatch):
    monkeypatch.setattr(idle, "IDLE_SECONDS", 0.02)
    monkeypatch.setattr(idle, "MIN_WEIGHT_BYTES", 0)


def building():
    return any(each.name == "foredraft-warm-up" for each in threading.enumerate())


def test_an_idle_server_builds_the_table_and_then_drafts_from_it(load):
    llm = load()
    with hosted(ServedModel("tiny", llm), warm_up=True) as host:
        before = host.chat().choices[0].message.content
        until(lambda: not building())
        assert missing_tokens(runner_of(llm)) == 0
        assert host.chat().choices[0].message.content == before


def test_a_request_interrupts_the_pass_under_way(load, monkeypatch, caplog):
    llm, forward = load(), NativeModel.forward
    core, entered, errors = runner_of(llm).models.runtimes.core, threading.Event(), []
    expected = llm.generate("Hello", max_tokens=8).token_ids

    def held(model, segments, groups=()):
        """The builder's first batch lasts until something interrupts it."""
        if len(segments) > 1 and not entered.is_set():
            entered.set()
            until(lambda: core.interrupted)
        try:
            return forward(model, segments, groups)
        except InterruptedError as error:
            errors.append(error)
            raise

    monkeypatch.setattr(NativeModel, "forward", held)
    with idle.warming_up_when_idle(runner_of(llm)):
        assert entered.wait(30)
        assert llm.generate("Hello", max_tokens=8).token_ids == expected
        until(lambda: not building())
    assert len(errors) == 1
    assert missing_tokens(runner_of(llm)) == 0
    assert not caplog.records


def test_nothing_is_built_while_another_model_has_a_request(load, passes):
    llm, other = load(), load()
    stream = other.stream("Hello", max_tokens=200)
    next(stream)
    with idle.warming_up_when_idle(runner_of(llm), [runner_of(other)]):
        for _ in range(10):
            threading.Event().wait(0.01)
            next(stream)
        assert all(model is not runner_of(llm).target for model, _ in passes)
        stream.close()
        until(lambda: not building())
    assert missing_tokens(runner_of(llm)) == 0


def test_requests_at_any_moment_get_their_own_tokens(load, monkeypatch, caplog):
    monkeypatch.setattr(idle, "IDLE_SECONDS", 0.001)
    monkeypatch.setattr("foredraft.warm_up.building.TABLE_TOKENS", 10**6)
    llm = load()
    expected = llm.generate("Hello", max_tokens=6).token_ids
    with idle.warming_up_when_idle(runner_of(llm)):
        for number in range(60):
            threading.Event().wait(number % 12 / 1000)
            assert llm.generate("Hello", max_tokens=6).token_ids == expected
        assert building()
    assert not building()
    assert not caplog.records


@pytest.mark.parametrize("options", [{"draft": "none"}, {"runtime": "torch"}])
def test_it_does_not_start_where_the_table_is_unused_or_a_pass_cannot_be_interrupted(load, options):
    with idle.warming_up_when_idle(runner_of(load(**options))):
        assert not building()
