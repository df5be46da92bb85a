"""Clients that are silent, slow or many, against a server whose patience is short."""

import resource
import socket
import sys
from contextlib import ExitStack, closing, suppress

import pytest

from tests.support.server import eventually, serve

IMPATIENT = """
import resource, sys
from stanchion.cli.main import main
from stanchion.server import bodies, connections
resource.setrlimit(resource.RLIMIT_NOFILE, (300, 400))
connections.IDLE_SECONDS = connections.UNREAD_SECONDS = bodies.SILENT_SECONDS = 2
sys.exit(main())
"""
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
OFFER = b"Connection: upgrade\r\nUpgrade: h2c\r\n"


@pytest.fixture(scope="module")
def impatient(tiny):
    flags = ("--threads", 1, "--max-num-seqs", 8, "--max-num-queued-reqs", 0)
    with serve(tiny, *flags, command=(sys.executable, "-c", IMPATIENT, "serve")) as running:
        running.http.headers["Connection"] = "close"  # or it would race the server's close
        yield running


def connect(server, data=b"", source="127.0.0.1"):
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), 60, (source, 0))
    with suppress(ConnectionError):
        connection.sendall(data)
    return connection


def all_that_comes(connection):
    """Returns once the server has closed it."""
    received = b""
    with connection, suppress(ConnectionError):
        while data := connection.recv(1 << 16):
            received += data
    return received


def test_a_connection_that_stops_sending_is_closed(impatient):
    starts = (b"", b"GET /heal", b"GET /health HTTP/1.1\r\n\r\nGET", HEAD % 100 + b"{")
    silent, half_head, second_head, half_body = map(
        all_that_comes, [connect(impatient, start) for start in starts]
    )
    assert silent == half_head == b"" and second_head.count(b"HTTP/1.1") == 1
    assert half_body.startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        pytest.param(b"A: " + b"a" * 40_000, b"longer than 32768", id="a long header"),
        pytest.param(b"A: a\r\n" * 1000 + b"\r\n", b"longer than 32768", id="many headers"),
        pytest.param(b"\r\nGET /health HTTP/1.1\r\n" * 99, b"pipelined", id="many pipelined"),
        pytest.param(b"Host: a\r\nHost: b\r\n\r\n", b"Host", id="two hosts"),
        pytest.param(b"Content-Length: many\r\n\r\n", b"Content-Length", id="no number"),
        pytest.param(OFFER + b"Host: a\r\nHost: b\r\n\r\n", b"Host", id="two hosts and an offer"),
        pytest.param(OFFER + b"\r\n?", b"method", id="no method after an offer"),
    ],
)
def test_a_head_that_is_wrong_or_would_hold_much_memory_is_refused(impatient, rest, cause):
    reply = all_that_comes(connect(impatient, b"GET /health HTTP/1.1\r\n" + rest))
    assert reply.startswith(b"HTTP/1.1 400") and cause in reply.partition(b"\r\n\r\n")[2]


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_probe_needs_no_host_header(server, version):
    probe = b"GET /health HTTP/%b\r\nConnection: close\r\n\r\n" % version
    assert all_that_comes(connect(server, probe)).startswith(b"HTTP/1.1 200")


def test_a_long_url_is_refused_without_any_header(impatient):
    reply = all_that_comes(connect(impatient, b"GET /%b HTTP/1.1\r\n\r\n" % (b"a" * 33_000)))
    assert reply.startswith(b"HTTP/1.1 400") and b"longer than 32768" in reply


def test_a_url_that_is_refused_stays_out_of_the_log(server):
    logged = len(server.log())
    reply = all_that_comes(connect(server, b"GET http://x:99999/?key=secret HTTP/1.1\r\n\r\n"))
    assert reply.startswith(b"HTTP/1.1 400")
    assert "with 400" in server.log()[logged:] and "secret" not in server.log()[logged:]


@pytest.mark.parametrize("url", [b"http://x/", b"http://x", b"http://x?a=b"])
def test_a_whole_url_needs_no_path(server, url):
    reply = all_that_comes(connect(server, b"GET %b HTTP/1.0\r\n\r\n" % url))
    assert reply.startswith(b"HTTP/1.1 200") and reply.endswith(server.http.get("/").content)


@pytest.mark.parametrize(("body", "status"), [(b'{"prompt": "a"}', b"200"), (b"", b"400")])
def test_a_length_may_begin_with_any_number_of_zeros(server, body, status):
    request = b"POST /tokenize HTTP/1.0\r\nContent-Length: %05000d \r\n\r\n%b" % (len(body), body)
    assert all_that_comes(connect(server, request)).startswith(b"HTTP/1.1 " + status)


def test_a_trailer_is_not_taken_for_a_header(server):
    logged = len(server.log())
    request = b"POST /tokenize HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n"
    request += b'X-Forwarded-For: 192.0.2.1\r\n\r\nf\r\n{"prompt": "a"}\r\n0\r\n'
    request += b"X-Forwarded-For: 192.0.2.2\r\n\r\n"
    assert all_that_comes(connect(server, request)).startswith(b"HTTP/1.1 200")
    eventually(lambda: "192.0.2." in server.log()[logged:])
    assert "192.0.2.2" not in server.log()[logged:]


def test_a_reply_that_is_never_read_gives_up_its_memory(impatient):
    fields = {"prompt": "a", "n": 8, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20}
    fields |= {"return_tokens_as_token_ids": True, "stream": True}
    with closing(impatient.send("/v1/completions", **fields)):
        eventually(lambda: impatient.metric("stanchion:request_memory_bytes") > 0)
        eventually(lambda: impatient.metric("stanchion:request_memory_bytes") == 0)


@pytest.mark.parametrize(
    "start",
    [b"", HEAD % 100 + b"{", b"GET /health HTTP/1.1\r\n\r\n" + HEAD % 100],
    ids=["silent", "half-sent", "half-sent behind another"],
)
def test_connections_take_neither_the_queue_nor_a_restarts_descriptors(impatient, start):
    assert resource.prlimit(impatient.process.pid, resource.RLIMIT_NOFILE) == (400, 400)
    wanted = impatient.choice()
    with ExitStack() as crowd:
        for _ in range(450):
            crowd.enter_context(connect(impatient, start))
        assert impatient.status("/health") == 200
        impatient.workers()[0].kill()
        assert impatient.choice() == wanted


def test_a_crowd_of_connections_does_not_cut_off_an_upload_from_another_address(impatient):
    with (
        connect(impatient, HEAD % 466 + b'{"prompt": "a"', "127.0.0.2") as slow,
        ExitStack() as crowd,
    ):
        for _ in range(450):
            crowd.enter_context(connect(impatient))
            slow.sendall(b" ")
        assert impatient.status("/health") == 200
        slow.sendall(b" }")
        assert slow.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_offer_of_another_protocol_is_ignored_and_the_body_is_read(server, is_chunked):
    """Java's HttpClient and `curl --http2` make one."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"}
    wanted = server.ok("/tokenize", prompt="ferry")
    pieces = [b'{"prompt": ', b'"ferry"}']
    for _ in range(2):  # on one connection
        content = iter(pieces) if is_chunked else b"".join(pieces)
        assert server.http.post("/tokenize", content=content, headers=offer).json() == wanted


def test_offers_may_arrive_in_one_piece_with_their_bodies(server):
    request = b"POST /tokenize HTTP/1.1\r\nConnection: %b\r\nUpgrade: h2c\r\n"
    request += b'Content-Length: 15\r\n\r\n{"prompt": "a"}'
    sent = request % b"upgrade" + request % b"upgrade, close" + b"GET /too-late HTTP/1.1\r\n\r\n"
    replies = all_that_comes(connect(server, sent))
    assert replies.count(b"HTTP/1.1") == replies.count(b"HTTP/1.1 200") == 2
