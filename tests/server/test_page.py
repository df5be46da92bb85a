"""The page at /, in headless Chromium, behind a prefix and an API key."""

import base64
import io
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support import faulty, templates
from tests.support.server import eventually

CHROMIUM = shutil.which("chromium")
KEY = "sésame"
MARKUP = "<img src=x onerror=alert(1)> &amp; <b>é</b>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
expect.set_options(timeout=60_000)  # only to keep a failure finite


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    cues = tmp_path_factory.mktemp("cues")
    flags = "--chat-template", templates.QWEN3, "--reasoning-parser", "qwen3", "--threads", 1
    with faulty.serve_scripted(tiny, cues, *flags, "--root-path=/llm", "--api-key", KEY) as server:
        server.http.headers = {"x-api-key": KEY.encode()}
        server.cues = cues
        yield server


@pytest.fixture(scope="module")
def tab(browser, guarded):
    """It must ask nothing of any other address, and break no rule of its own policy."""
    page, urls, faults = browser.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    reply = page.goto(f"{guarded.url}/llm")
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    for key, answer in (("wrong", "The server refused that key."), (KEY, "Ready")):
        page.get_by_label("API key", exact=True).fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_text(answer)).to_be_visible()
    yield page
    assert not faults and all(url.startswith((f"{guarded.url}/llm", "data:")) for url in urls)


@pytest.fixture
def page(tab):
    """The key outlasts a reload."""
    tab.set_viewport_size({"width": 1000, "height": 600})
    tab.reload()
    expect(tab.get_by_text("Ready")).to_be_visible()
    return tab


def say(page, text):
    """Returns the request's body."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Send").click()
    return sent.value.post_data_json


def test_a_chat_shows_reasoning_and_text_as_text_and_moves_the_figures(page, guarded):
    guarded.dictate(f"<think>{MARKUP}?</think>{MARKUP}")
    say(page, MARKUP)
    expect(page.locator(".note")).to_contain_text("tokens in")
    expect(page.locator(".text")).to_have_text([MARKUP, f"{MARKUP}?", MARKUP])
    assert page.locator("#turns :is(img, b)").count() == 0
    expect(page.locator("#first-token")).to_contain_text("s")
    expect(page.locator("#replicas td")).to_have_text(["0 · up", "0", "0%", "0"])
    said = [message["content"] for message in say(page, "Why?")["messages"]]
    assert said == [MARKUP, MARKUP, "Why?"]

    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 320
    expect(page.get_by_text("Replicas")).to_be_hidden()
    page.get_by_role("button", name="Status").click()
    expect(page.get_by_text("Replicas")).to_be_visible()


def test_a_message_that_is_refused_or_stopped_goes_back_into_the_box(page, guarded):
    say(page, long := "x" * 2000)
    expect(page.locator("#problem")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value(long)

    (guarded.cues / "paused").touch()
    say(page, "Wait")
    expect(page.locator("#running")).to_have_text("1")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Message")).to_have_value("Wait")
    eventually(lambda: guarded.http.get("/load").json() == {"server_load": 0})
    (guarded.cues / "paused").unlink()
    assert page.locator("article").count() == 0


def test_a_picture_is_sent_as_it_is_and_kept_if_it_is_refused(page, guarded):
    status = guarded.http.get("/status").json()
    assert not status["takes_pictures"] and not page.get_by_text("Add picture").is_visible()
    page.route("**/status", lambda route: route.fulfill(json=status | {"takes_pictures": True}))
    Image.new("RGB", (8, 8), "red").save(png := io.BytesIO(), "PNG")
    files = {"red.png": png.getvalue(), "notes.png": b"text"}
    with page.expect_file_chooser() as asked:
        page.get_by_text("Add picture").click()
    asked.value.set_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(page.locator("#problem")).to_have_text("notes.png cannot be read as a picture.")
    picture, _ = say(page, "What is it?")["messages"][0]["content"]
    encoded = base64.b64encode(png.getvalue()).decode()
    assert picture["image_url"]["url"] == f"data:image/png;base64,{encoded}"
    expect(page.locator("#problem")).to_contain_text("image")
    expect(page.locator("#attached img")).to_have_attribute("alt", "red.png")
