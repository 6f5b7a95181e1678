"""One request, whatever it holds, harms no other."""

import http.client
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from grammar.hostile import CHAINED, GREEDY
from server.hosting import HELLO, command, hosted, streamed_text, text_of, until

from foredraft import LLM
from foredraft.grammar.compiler import CompiledGrammar
from foredraft.requests.request import grammar_of
from foredraft.server import limits, preprocessing
from foredraft.server.models import ServedModel

# About 40 KB a token, so that the sockets' buffers fill at once.
FLOOD = {"messages": HELLO, "stream": True, "n": 32, "logprobs": True, "top_logprobs": 20}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def non_reading_client(host, fields):
    """A client that sends a request, and reads nothing."""
    client, body = socket.socket(), json.dumps(fields).encode()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", host.port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    client.sendall(head.encode() + body)
    return client


def until_steady(figure):
    seen = [None]

    def steady():
        time.sleep(0.2)
        seen.append(figure())
        return seen[-1] == seen[-2] and seen[-1]

    return until(steady)


@pytest.mark.parametrize("schema", [CHAINED, GREEDY], ids=["chained", "greedy"])
def test_a_schema_that_crashes_llguidance_gets_a_400(host, oracle, schema):
    bystander = host.stream(max_tokens=300)
    with pytest.raises(openai.BadRequestError, match="too complex") as refusal:
        host.chat(response_format=as_format(schema))
    assert refusal.value.param == "response_format"
    assert streamed_text(bystander) == oracle.chat(HELLO, max_tokens=300).text


def test_many_answers_share_one_compilation_and_two_processes(host, monkeypatch):
    made, init = [], CompiledGrammar.__init__
    monkeypatch.setattr(CompiledGrammar, "__init__", lambda *given: made.append(init(*given)))
    schema = {"enum": [f"{n} is a rather long value" for n in range(3000)]}
    fields = {"response_format": as_format(schema), "n": 16, "temperature": 1, "max_tokens": 99}
    host.chat(**fields)
    before = set(psutil.Process().children(recursive=True))
    stream = host.chat(stream=True, **fields)
    chunks = [next(stream) for _ in range(40)]
    assert len(set(psutil.Process().children(recursive=True)) - before) <= 2
    chunks += stream
    assert {json.loads(text_of(chunks, index)) for index in range(16)} <= set(schema["enum"])
    assert len(made) == 1


def test_a_new_schema_is_serialised_once(host, monkeypatch):
    serialised = []
    monkeypatch.setattr(
        preprocessing, "grammar_of", lambda options: serialised.append(1) or grammar_of(options)
    )
    response = host.chat(response_format=as_format({"const": "unseen"}))
    assert (response.choices[0].message.content, len(serialised)) == ('"unseen"', 1)


def test_grammars_that_wait_to_be_compiled_hold_up_no_other_request(endless, monkeypatch):
    done, wait = [], CompiledGrammar.wait
    with (
        hosted(ServedModel("tiny", LLM(endless, threads=1))) as host,
        ThreadPoolExecutor(50) as pool,
    ):
        known = as_format({"const": 2})
        host.chat(response_format=known)
        monkeypatch.setattr(
            CompiledGrammar, "wait", lambda self: until(lambda: done or self.done) and wait(self)
        )
        held = [pool.submit(host.chat, response_format=as_format({"const": 1})) for _ in range(50)]
        time.sleep(0.3)
        assert host.chat().choices
        assert host.chat(response_format=known).choices[0].message.content == "2"
        done.append(True)
        assert {each.result().choices[0].message.content for each in held} == {"1"}


def test_a_stream_that_is_not_read_pauses_and_goes_on_whole(endless, oracle, monkeypatch):
    monkeypatch.setattr(limits, "UNSENT_STEPS", 8)
    model = ServedModel("tiny", LLM(endless, threads=1, max_batch=4))
    with (
        hosted(model) as host,
        non_reading_client(host, {**FLOOD, "n": 4, "max_tokens": 600}) as client,
    ):
        until(lambda: host.metric("running") == 4)
        handles = model.runner.scheduler._started
        until_steady(lambda: handles[0].sent)
        assert sum(handle.sent for handle in handles) < host.metric("generated_tokens_total") + 200
        assert host.metric("running") == 4
        assert host.chat().choices  # Their slots in the batch are free meanwhile.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        (response := http.client.HTTPResponse(client)).begin()
        events = re.findall(rb"data: (\{.*)", response.read())
    choices = [json.loads(event)["choices"][0] for event in events]
    text = "".join(choice["delta"]["content"] for choice in choices if choice["index"] == 3)
    assert text == oracle.chat(HELLO, max_tokens=600).text


def test_a_client_that_stops_reading_loses_its_connection(endless, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.3)
    with (
        hosted(ServedModel("tiny", LLM(endless, threads=1))) as host,
        non_reading_client(host, FLOOD) as client,
    ):
        until(lambda: host.metric("requests_total", status="499"))
        address = client.getsockname()
        until(lambda: all(each.raddr != address for each in psutil.Process().net_connections()))
        assert host.metric("running") == 0


def test_a_body_that_trickles_gets_a_408(host, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.3)
    with socket.create_connection(("127.0.0.1", host.port), 0.05) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n\r\n")

        def refused():
            try:
                return client.recv(99)
            except TimeoutError:
                return client.sendall(b" ")

        assert b" 408 " in until(refused)


def test_sigterm_ends_a_server_whose_client_has_stopped_reading(endless, tmp_path):
    with (
        command(tmp_path / "log", "--model", endless) as (host, process),
        non_reading_client(host, FLOOD),
    ):
        until_steady(lambda: host.metric("generated_tokens_total"))
        process.terminate()
        assert process.wait(limits.STALL_SECONDS / 2) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()
