import os
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright
from server.hosting import hosted, until

from foredraft import LLM
from foredraft.engine.detokenizer import Detokenizer
from foredraft.server.models import ServedModel

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Install chromium, or name it in CHROMIUM.")


@pytest.fixture(scope="module")
def browser():
    # Playwright turns off the background networking. No name resolves, in case any is left.
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def ask(page, text, limit=80):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Token limit").fill(str(limit))
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_is_coloured_timed_and_compared_with_plain_decoding(page, host, oracle):
    fetched = []
    page.on("request", lambda request: fetched.append(request))
    page.goto(host.url)
    ask(page, "Hello", limit=300)
    page.get_by_role("button", name="Compare with plain decoding").click()
    expect(page.locator(".comparison")).to_contain_text("The same tokens, at ")
    fast, plain = page.locator(".answer").all()
    wanted = oracle.generate("Hello", max_tokens=300).text
    for answer in (fast, plain):
        assert answer.locator(".text").text_content() == wanted
        expect(answer.locator(".speed")).to_contain_text("tokens/s")
    colour = "span => getComputedStyle(span).backgroundColor"
    origins = ("guess", "correction", "plain")
    assert len({fast.locator(f".{origin}").first.evaluate(colour) for origin in origins}) == 3
    assert plain.locator("span.plain").count() == 300

    page.get_by_label("Temperature").fill("1")
    ask(page, "More")
    page.get_by_role("button", name="Compare with plain decoding").click()
    expect(page.locator(".comparison").nth(1)).to_contain_text("The same tokens")
    contents = [message["content"] for message in fetched[-1].post_data_json["messages"]]
    assert contents == ["Hello", wanted, "More"]
    assert all(request.url.startswith(host.url) for request in fetched)


def test_the_text_of_the_user_the_model_and_the_operator_stays_text(page, endless, monkeypatch):
    monkeypatch.setattr(Detokenizer, "add", lambda *_: MARKUP)
    with hosted(ServedModel(MARKUP, LLM(endless, threads=1))) as host:
        page.goto(host.url)
        ask(page, MARKUP, limit=2)
        expect(page.locator(".text")).to_have_text(MARKUP * 2)
        for place in (".question", "#model"):
            expect(page.locator(place)).to_have_text(MARKUP)
        assert (page.locator("img, b").count(), page.title()) == (0, "Foredraft")


def test_speed_is_live_and_stop_ends_the_answer(page, host, monkeypatch):
    monkeypatch.setattr(Detokenizer, "add", lambda *_: time.sleep(0.02) or "a")
    left = host.metric("requests_total", status="499")
    page.goto(host.url)
    ask(page, "Hello", limit=8000)
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".speed")).to_have_text("Stopped")
    until(lambda: host.metric("requests_total", status="499") == left + 1)


def test_the_page_asks_for_the_key_and_keeps_a_refused_message(page, checkpoint):
    with hosted(ServedModel("gpt2", LLM(checkpoint("gpt2"), threads=1)), api_key="sesame") as host:
        page.goto(host.url)
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Unlock").click()
        ask(page, "long " * 99)
        expect(page.get_by_role("alert")).to_contain_text("context holds 256")
        expect(page.get_by_label("Message")).to_have_value("long " * 99)
        ask(page, "A model without a template continues")
        expect(page.locator(".compare")).to_be_visible()
