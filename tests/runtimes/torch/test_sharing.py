"""How the torch runtime shares a device and the engine's thread. Accelerators are mocked."""

import threading

import pytest
import torch
from server.hosting import until

from foredraft import LLM, ForedraftError
from foredraft.api.llm import runner_of
from foredraft.core.contracts import EncoderInput, chain
from foredraft.core.pausing import completed
from foredraft.runtimes.torch import network
from foredraft.runtimes.torch.model import TorchModel

GPU = torch.device("cuda", 0)
SOURCE = [n % 200 for n in range(300)]


@pytest.fixture(scope="module")
def t5(checkpoint):
    return LLM(checkpoint("t5", eos_token_id=None), runtime="torch", device="cpu", draft="none")


def test_a_pass_ends_only_when_its_device_is_done(t5, monkeypatch):
    model, waits = runner_of(t5).target, []
    monkeypatch.setattr(model.network, "devices", {GPU})
    monkeypatch.setattr(torch.accelerator, "synchronize", waits.append)
    cache = model.open(EncoderInput([1, 2]))
    assert waits == [GPU]
    model.forward([chain(cache, [1], 0)])
    assert waits == [GPU, GPU]


@pytest.mark.parametrize(("free", "widest"), [(1, 1), (10**12, 2)])
def test_admission_asks_the_device_for_its_memory(checkpoint, monkeypatch, free, widest):
    llm = LLM(checkpoint(eos_token_id=None), runtime="torch", device="cpu", draft="none")
    monkeypatch.setattr(runner_of(llm).target.network, "devices", {GPU})
    monkeypatch.setattr(network, "synchronize", lambda device: None)
    monkeypatch.setattr(network, "free_bytes", lambda device: free)
    monkeypatch.setattr("foredraft.engine.admission.free_memory", lambda: 10**12 + 1 - free)
    sizes, forward = [], TorchModel.forward
    monkeypatch.setattr(TorchModel, "forward", lambda m, s: sizes.append(len(s)) or forward(m, s))
    next(stream := llm.stream([1], max_tokens=9))
    llm.generate([2], max_tokens=2)
    stream.close()
    assert max(sizes) == widest


def test_a_long_input_is_encoded_as_a_short_one_is(t5):
    model = runner_of(t5).target
    sliced, whole = completed(model.opening(EncoderInput(SOURCE))), model.open(EncoderInput(SOURCE))
    assert torch.equal(sliced.encoding.hidden, whole.encoding.hidden)


def test_others_go_on_beside_a_long_input_and_its_work_stops_with_its_client(t5):
    model, free, layers = runner_of(t5).target, threading.Event(), []

    def held(layer, inputs):
        if inputs[0].shape[1] == len(SOURCE):
            layers.append(threading.current_thread())
            free.wait(30)

    blocks = model.network.module.get_encoder().block
    hooks = [block.register_forward_pre_hook(held) for block in blocks]
    try:
        work = model.opening(EncoderInput(SOURCE))
        until(lambda: next(work) or layers)
        assert len(t5.generate([3], max_tokens=4).token_ids) == 4
        work.close()
    finally:
        free.set()
        layers[0].join(30)
        for hook in hooks:
            hook.remove()
    assert len(layers) == 1 < len(blocks)


def test_an_input_whose_scores_cannot_fit_is_refused(t5, monkeypatch):
    monkeypatch.setattr("foredraft.core.machine.free_memory", lambda: 10**9)
    with pytest.raises(ForedraftError, match=r"Encoding 16,000 tokens on torch needs 8\.19 GB"):
        t5.generate([1] * 16000)
