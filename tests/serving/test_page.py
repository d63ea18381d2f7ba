"""The page at `/`, in a real browser with a simulated microphone."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from servers import SAID, exactly, recording

from cosyexport import Voice

BROWSER = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
MARKUP = "<img src=x onerror=alert(1)>"
TOKENS = 45  # enough for two chunks
COUNT_PLAYED = """
    window.played = 0;
    const start = AudioBufferSourceNode.prototype.start;
    AudioBufferSourceNode.prototype.start = function (...when) {
        window.played += this.context.state === "closed" ? 0 : this.buffer.length;
        start.apply(this, when);
    };
"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("There is no Chromium or Chrome on PATH")
    with sync_playwright() as playwright:
        microphone = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        yield (launched := playwright.chromium.launch(executable_path=BROWSER, args=microphone))
        launched.close()


@pytest.fixture
def spoken(service, monkeypatch):
    """The text and the voice of each request. Their length is fixed, which the page has no field for."""
    asked, stream = [], service.tts.stream

    def short(text, voice, **options):
        asked.append((text, voice))
        return stream(text, voice, **options | exactly(TOKENS if len(asked) == 1 else 3))

    monkeypatch.setattr(service.tts, "stream", short)
    return asked


@pytest.fixture
def visit(browser):
    """Opens a server's page. It may raise no error, open no dialog, and ask no other place for anything."""
    page, mishaps = browser.new_page(), []
    page.add_init_script(COUNT_PLAYED)
    page.on("pageerror", mishaps.append)
    page.on("dialog", mishaps.append)

    def open_page(server):
        own = server.url, "blob:", "data:"
        page.on("request", lambda request: request.url.startswith(own) or mishaps.append(request.url))
        page.goto(server.url)
        return page

    yield open_page
    page.close()
    assert mishaps == []


def speak(page):
    page.click("#speak")
    expect(page.locator("#status")).to_have_text("Done.")


def test_it_asks_for_the_key_and_plays_a_chosen_voice(visit, serving_folder, folder, spoken, ann):
    ann.save(folder / f"{MARKUP}.safetensors")
    page = visit(serving_folder(api_key="sesame", voice_uploads=False))
    for key, status in ("wrong", "That API key is wrong."), ("sesame", ""):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#status")).to_have_text(status)
    assert page.locator("#voice option").all_inner_texts() == [MARKUP, "ann", "demo", "小明"]
    page.fill("#text", "Hello <b>there</b>.")
    speak(page)
    assert spoken == [("Hello <b>there</b>.", ann)] and page.evaluate("played") == TOKENS * 960
    assert int(page.inner_text("#first-audio").removesuffix(" ms")) < 1000 * float(page.inner_text("#took")[:-2])
    expect(page.locator("#replay")).to_have_js_property("duration", TOKENS / 25)
    page.fill("#text", "...")
    page.click("#speak")
    expect(page.locator("#status.error")).to_contain_text("nothing to say")


def test_a_voice_can_be_uploaded_recorded_and_saved(visit, serving_folder, folder, spoken, ann):
    page = visit(serving_folder())
    page.set_input_files("#file", {"name": "notes.wav", "mimeType": "audio/wav", "buffer": b"text"})
    expect(page.locator("#status.error")).to_contain_text("cannot read that file")
    page.set_input_files("#file", {"name": "ann.wav", "mimeType": "audio/wav", "buffer": recording()})
    page.fill("#transcript", SAID)
    speak(page)
    assert np.array_equal(spoken[0][1].text_ids, ann.text_ids) and len(spoken[0][1].tokens) == len(ann.tokens)

    page.click("#record")
    expect(page.locator("#status")).to_have_text("Recording…")
    page.wait_for_timeout(1500)
    page.click("#record")
    expect(page.locator("#status")).to_contain_text("Your recording lasts")
    page.fill("#name", "mine")
    page.click("#save")
    expect(page.locator("#voice")).to_have_value("mine")
    speak(page)
    assert spoken[1][1] == Voice.load(folder / "mine.safetensors") != spoken[0][1]


def test_a_page_of_another_origin_opens_the_socket_only_with_leave(browser, server, serving):
    opens = """url => new Promise(resolve => {
        const socket = new WebSocket(url.replace("http", "ws") + "/v1/audio/speech/stream", ["bearer", "sesame"]);
        socket.onopen = () => resolve(true);
        socket.onerror = () => resolve(false);
    })"""
    with browser.new_page() as page:
        page.goto(f"{server.url}/health")
        assert not page.evaluate(opens, serving(api_key="sesame").url)
        assert page.evaluate(opens, serving(api_key="sesame", cors_origin=server.url).url)
