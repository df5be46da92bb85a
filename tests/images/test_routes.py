"""Images over HTTP: each API's spelling, where they may come from, and what is refused."""

import asyncio
import base64
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import uvloop

from stanchion import LLM, SamplingParams
from stanchion.api.pictures import fetch
from stanchion.types import limits
from stanchion.types.errors import InvalidRequestError
from tests.support.garbage import uncollected
from tests.support.server import eventually, serve
from tests.support.vision import IMAGE, IMAGE_ID, data_url, noise, png_of_size, saved

CHAT = "/v1/chat/completions"
FILE, OTHER = saved(noise(90, 50)), saved(noise(90, 50, seed=1))
URL = data_url(FILE)
BLOCK = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(FILE).decode()}}
GREEDY = {"max_tokens": 10, "temperature": 0, "ignore_eos": True}


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        _, route, rest = f"{self.path}/".split("/", 2)
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(route, 200))
        self.send_header("Location", unquote(rest[:-1]) if route == "to" else self.path)
        self.send_header("Content-Encoding", route if route == "gzip" else "identity")
        self.end_headers()
        with suppress(OSError):
            if route == "stall":
                self.rfile.read(1)  # until the client leaves
            while route == "endless":
                self.wfile.write(bytes(1 << 16))
            self.wfile.write(FILE)

    def log_message(self, *arguments):
        pass


@contextmanager
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.seen, server.name = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.name}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def hosts():
    """One that is listed, and one that is not."""
    with host() as listed, host() as unlisted, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        yield listed, unlisted


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    allowed = tmp_path_factory.mktemp("media") / "allowed"
    allowed.mkdir()
    return allowed


@pytest.fixture(scope="module")
def seeing(vision, hosts, folder):
    flags = ["--allowed-local-media-path", folder, "--allowed-media-domains", hosts[0].name]
    flags += ["--limit-mm-per-prompt.image", 8, "--request-memory-bytes", "16M", "--threads", 1]
    with serve(vision("qwen3-vl"), *flags, "--kv-cache-memory-bytes", "16M") as server:
        yield server


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def said(server, *parts, **fields):
    reply = server.ok(CHAT, messages=user(*parts), logprobs=True, **GREEDY | fields)
    return reply["choices"][0]


def refusal(server, *parts, **fields):
    reply = server.post(CHAT, messages=user(*parts), **GREEDY | fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def test_every_api_shows_the_same_picture_and_counts_its_tokens(seeing):
    chat = seeing.ok(CHAT, messages=user(link(URL)), return_token_ids=True, **GREEDY)
    text, prompt = chat["choices"][0]["message"]["content"], chat["prompt_token_ids"]
    assert prompt.count(IMAGE_ID) == 11 * 6
    assert text != said(seeing, link(data_url(OTHER)))["message"]["content"]
    response = seeing.ok(
        "/v1/responses", input=user({"type": "input_image", "image_url": URL}), **GREEDY
    )
    assert response["output"][0]["content"][0]["text"] == text
    assert response["usage"]["input_tokens_details"]["cached_tokens"] >= 64
    assert seeing.ok("/v1/messages", messages=user(BLOCK), **GREEDY)["content"][0]["text"] == text
    assert seeing.ok("/tokenize", messages=user(link(URL)))["tokens"] == prompt
    counted = seeing.ok("/v1/messages/count_tokens", messages=user(BLOCK))
    assert counted["input_tokens"] == len(prompt)
    events = seeing.events(CHAT, messages=user(link(URL)), **GREEDY)
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == text


def test_a_picture_that_overflows_the_context_alone_is_an_overflow_to_anthropics_clients(vision):
    with serve(vision("qwen3-vl"), "--max-model-len", 48, "--threads", 1) as short:
        error = short.post("/v1/messages", messages=user(BLOCK), **GREEDY).json()["error"]
    assert error["message"].startswith("prompt is too long: the image in")


def test_a_tools_result_may_hold_a_picture(seeing, hosts):
    def reply(block):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return seeing.ok("/v1/messages", messages=user() + turns, **GREEDY)["content"]

    linked = {"type": "image", "source": {"type": "url", "url": hosts[0].url}}
    assert reply(BLOCK) == reply(linked) != reply(link(data_url(OTHER)))
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    image = {"type": "input_image", "image_url": hosts[0].url}
    output = {"type": "function_call_output", "call_id": "a", "output": [image]}
    response = seeing.ok("/v1/responses", input=[*user(), call, output], **GREEDY)
    assert response["output"][0]["content"][0]["text"] == reply(BLOCK)[0]["text"]


def test_a_placeholder_that_a_user_types_takes_no_picture(seeing):
    typed = {"type": "text", "text": f"Is {IMAGE} a tag?"}
    tokens = seeing.ok("/tokenize", messages=user(typed, link(URL), typed))["tokens"]
    first = tokens.index(IMAGE_ID)
    assert tokens.count(IMAGE_ID) == 68 and tokens[first + 1] != IMAGE_ID
    assert said(seeing, typed, link(URL), typed) != said(
        seeing, typed, link(data_url(OTHER)), typed
    )
    assert "surrogate" in refusal(seeing, {"type": "text", "text": "\ud8000\ud800"}, link(URL))


def test_a_request_may_ask_for_fewer_tokens_than_the_server_allows(seeing):
    fields = {"messages": user(link(URL)), "mm_processor_kwargs": {"max_pixels": 640}}
    assert seeing.ok("/tokenize", **fields)["tokens"].count(IMAGE_ID) == 8
    assert said(seeing, link(URL), mm_processor_kwargs={"max_pixels": 640}) != said(
        seeing, link(URL)
    )
    assert "leave room" in refusal(seeing, link(URL), mm_processor_kwargs={"min_pixels": 20_000})


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([link(URL)] * 9, "--limit-mm-per-prompt allows 8"),
        ([link(URL[:-99] + "*")], "base64 is damaged"),
        ([link(data_url(FILE[:-60]))], "the image in messages[0].content[0]: it is damaged"),
        ([link(data_url(png_of_size(9000, 9000)))], "9000 by 9000"),
        ([link(data_url(png_of_size(900, 2)))], "200 times"),
        ([link("/a/path.png")], "data:, file:"),
        ([{"type": "image_url"}], "given by a URL"),
        ([{"type": "input_image", "file_id": "file-1"}], "given by a URL"),
        ([{"type": "image", "source": {"type": "base64", "data": 5}}], "given by a URL"),
        ([{"type": "input_audio", "input_audio": {}}], "input_audio"),
        ([{"type": "video_url", "video_url": {"url": URL}}], "video_url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_a_400_that_names_its_fault(seeing, parts, cause):
    for stream in (False, True):
        assert cause in refusal(seeing, *parts, stream=stream)


@pytest.mark.parametrize("data", [b"no image", FILE[:-60]], ids=["header", "pixels"])
def test_a_bad_picture_among_others_is_named(seeing, data):
    messages = user(link(URL)) + user("See:", link(data_url(data)), link(data_url(OTHER)))
    error = seeing.post(CHAT, messages=messages, **GREEDY).json()["error"]
    assert error["param"] == "messages[1].content[1]"
    assert error["message"].startswith("image 2 of 3, in messages[1].content[1]: it is damaged")


def test_pictures_are_never_truncated(seeing):
    assert "cannot be truncated" in refusal(seeing, link(URL), truncate_prompt_tokens=40)
    assert "context length" in refusal(seeing, link(URL), {"type": "text", "text": "z" * 990})


def test_files_are_read_only_within_the_allowed_folder(seeing, folder):
    inside, outside = folder / "a cat.png", folder.with_name("allowed-not.png")
    for path in inside, outside:
        path.write_bytes(FILE)
    (folder / "link.png").symlink_to(outside)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    assert said(seeing, link(inside.as_uri())) == said(seeing, link(URL))
    for name in "../allowed-not.png", "%2E%2E/allowed-not.png", "link.png", "../none", "a%00":
        assert "not within" in refusal(seeing, link(f"{folder.as_uri()}/{name}"))
    assert "not within" in refusal(seeing, link(f"{folder.as_uri()}/loop/../link.png"))
    assert "not a regular file" in refusal(seeing, link(f"{folder.as_uri()}/pipe"))
    assert "No such file" in refusal(seeing, link(f"{folder.as_uri()}/none"))


def test_files_and_downloads_count_against_the_memory_budget(seeing, folder, hosts):
    (folder / "large.png").write_bytes(FILE + bytes(9 << 20))
    for url in (folder / "large.png").as_uri(), f"{hosts[0].url}/endless":
        assert "--request-memory-bytes" in refusal(seeing, link(url))


def test_requests_that_wait_for_memory_fetch_again_and_all_finish(seeing, hosts, folder):
    """Each holds a quarter of the budget."""
    (folder / "padded.png").write_bytes(FILE + bytes(3 << 20))
    parts = link((folder / "padded.png").as_uri()), link(f"{hosts[0].url}/waited")
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: said(seeing, *parts, max_tokens=300), range(8)))
    assert replies == [said(seeing, link(URL), link(URL), max_tokens=300)] * 8
    assert hosts[0].seen.count("/waited") > 8


def test_only_listed_hosts_are_fetched_from_even_by_a_redirect(seeing, hosts, folder):
    listed, unlisted = hosts
    assert said(seeing, link(f"{listed.url}/to/{listed.url}/a.png")) == said(seeing, link(URL))
    for url in [
        unlisted.url,
        f"http://{listed.name}@{unlisted.name}/",
        f"{listed.url}/to/{unlisted.url}",
        f"{listed.url}/to/{folder.as_uri()}/a.png",
    ]:
        assert "--allowed-media-domains" in refusal(seeing, link(url))
    assert not unlisted.seen
    assert "compressed it with gzip" in refusal(seeing, link(f"{listed.url}/gzip"))
    assert "answered 404" in refusal(seeing, link(f"{listed.url}/missing"))
    assert "more than 5 times" in refusal(seeing, link(f"{listed.url}/loop"))


def test_slow_hosts_hold_up_no_other_request(seeing, hosts):
    stalled = [seeing.send(CHAT, messages=user(link(f"{hosts[0].url}/stall"))) for _ in range(6)]
    eventually(lambda: hosts[0].seen.count("/stall") == 6)
    assert said(seeing, link(hosts[0].url)) == said(seeing, link(URL))
    for connection in stalled:
        connection.close()


def test_a_download_is_bounded_in_time_and_size(hosts, monkeypatch):
    fetcher = fetch.Fetcher([hosts[0].name], check_count=bool)
    monkeypatch.setattr(limits, "MAX_MEDIA_BYTES", 1 << 20)
    with pytest.raises(InvalidRequestError, match="bytes in all"):
        asyncio.run(fetcher.fill([link(f"{hosts[0].url}/endless")], cover=bool))
    monkeypatch.setattr(fetch, "SECONDS", 0.05)
    with pytest.raises(InvalidRequestError, match=r"/stall/again.*took over"):
        asyncio.run(fetcher.fill([link(f"{hosts[0].url}/stall/again")], cover=bool))


@pytest.mark.parametrize("route", ["endless", "missing", "stall", "uncovered", "long", "many"])
def test_a_failed_download_leaves_nothing_large_for_a_collection(hosts, monkeypatch, route):
    async def request():
        def cover(size):
            if size and route == "uncovered":
                raise InvalidRequestError(f"no room beside {len(body)} bytes")

        body = bytes(8 << 20)
        parts = {
            "long": lambda: [link(f"{hosts[0].url}/{'x' * (2 << 20)}")],
            "many": lambda: [link(f"http://{hosts[1].name}/{n:010000}") for n in range(400)],
        }.get(route, lambda: [link(f"{hosts[0].url}/{route}/x")])
        with suppress(InvalidRequestError, TimeoutError):
            async with asyncio.timeout(0.3 if route == "stall" else None):
                await fetcher.fill(parts(), cover)
            pytest.fail("it was fetched")

    async def held_after_request():
        await request()
        if ending := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(ending)
        await asyncio.sleep(0.01)  # the socket closes in a later turn
        return tracemalloc.get_traced_memory()

    fetcher = fetch.Fetcher([hosts[0].name], check_count=bool)
    monkeypatch.setattr(limits, "MAX_MEDIA_BYTES", 8 << 20)
    uvloop.run(request())  # the libraries import more on first use
    with uncollected():
        tracemalloc.start()
        held, peak = uvloop.run(held_after_request())
        tracemalloc.stop()
    assert held < 1 << 20 and peak > 8 << 20


def test_nothing_is_read_or_fetched_without_the_flags(vision, hosts, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    with LLM(vision("qwen3-vl"), threads=1) as llm:
        for url in hosts[1].url, (tmp_path / "a.png").as_uri():
            with pytest.raises(ValueError, match="--allowed-"):
                llm.chat(user(link(url)))
    assert not hosts[1].seen


def test_llm_fetches_too_and_leaves_its_messages_alone(vision, hosts):
    messages = [user(link(hosts[0].url)), user({"type": "image_pil", "image_pil": noise(90, 50)})]
    with LLM(vision("qwen3-vl"), allowed_media_domains=[hosts[0].name], threads=1) as llm:
        linked, given = llm.chat(messages, SamplingParams(**GREEDY, logprobs=0))
    assert linked.outputs == given.outputs and messages[0] == user(link(hosts[0].url))


def test_a_killed_worker_changes_no_bit(seeing):
    def ask(seed):
        return said(seeing, link(data_url(saved(noise(60, 70, seed)))), max_tokens=600, **salt)

    salt = {"cache_salt": "alone"}
    alone = list(map(ask, range(4)))
    salt, before = {"cache_salt": "killed"}, seeing.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(ask, range(4))
        eventually(lambda: seeing.metric("vllm:generation_tokens_total") > before)
        seeing.workers()[0].kill()
        assert list(replies) == alone
    assert ask(0) == alone[0] and seeing.metric("stanchion:worker_restarts_total") == 1
