"""TLS, Unix sockets, a proxy's prefix and CORS."""

import os
import socket
import ssl
from contextlib import closing

import httpx
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from stanchion.api.config import ServerConfig
from stanchion.cli.main import main
from stanchion.cli.serve import read_settings
from stanchion.server.listener import listen, tls_context
from stanchion.types.errors import StartupError
from tests.support.server import eventually, serve

SITE = "https://chat.example"
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def secured(tiny, tmp_path_factory):
    """One server with all of them at once."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("model").private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
    flags = f"""--uds {folder}/socket --ssl-certfile {folder}/own.pem --ssl-ca-certs {folder}/ca.pem
        --ssl-cert-reqs 2 --root-path llm/ --allowed-origins ["{SITE}"] --api-key secret"""

    def client(is_known=True):
        context = ssl.create_default_context(cafile=folder / "ca.pem")
        if is_known:
            authority.issue_cert("client").configure_cert(context)
        transport = httpx.HTTPTransport(verify=context, uds=str(folder / "socket"))
        return httpx.Client(transport=transport, base_url="https://model", timeout=120)

    with serve(tiny, *flags.split(), "--threads", 1, wait=False) as server, client() as server.http:
        eventually(lambda: server.status("/ready") == 200)
        server.client = client
        yield server


def test_routes_answer_with_the_prefix_and_without_it(secured):
    for root in ("", "/llm"):
        assert secured.status(f"{root}/ready") == 200
        assert secured.status(f"{root}/v1/models") == 401
        assert secured.post(f"{root}/v1/messages").json()["type"] == "error"  # Anthropic's shape
        body = {"prompt": "x", "stream": True}
        reply = secured.http.post(f"{root}/v1/completions", json=body, headers=KEY)
        assert reply.text.endswith("data: [DONE]\n\n")
    assert secured.http.get("/llm").headers["location"] == "/llm/"
    assert secured.status("/llm/llm/ready") == secured.status("/llmready") == 401
    assert (
        'handler="/v1/completions",method="POST",status="2xx"} 2'
        in secured.http.get("/metrics").text
    )


def test_a_client_without_a_certificate_is_turned_away(secured):
    with secured.client(is_known=False) as stranger, pytest.raises(httpx.TransportError):
        stranger.get("/health")


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA().create_child_ca()
    own = authority.issue_cert("model")
    key, chain = own.private_key_pem.bytes(), [pem.bytes() for pem in own.cert_chain_pems]
    encrypted = serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"password"),
    )
    for name, content in {
        "key": key,
        "chain": b"".join(chain),
        "reversed": b"".join(reversed(chain)),
        "der": ssl.PEM_cert_to_DER_cert(chain[0].decode()),
        "flat": key.replace(b"\n", b" "),
        "encrypted": encrypted,
        "rsa": trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes(),
    }.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    "chain, key, message",
    [
        ("chain", None, "chain holds no private key as PEM text; give one with --ssl-keyfile"),
        ("chain", "absent", "cannot read absent: No such file"),
        ("key", "chain", "key holds no certificate"),
        ("der", "key", "der holds no certificate as PEM text"),
        ("reversed", "key", "the key is not that of the first certificate"),
        ("chain", "rsa", "the key is not that of the first certificate"),
        ("chain", "flat", "has lost its line breaks"),
        ("chain", "encrypted", "the key is encrypted"),
    ],
)
def test_a_wrong_tls_file_is_named_with_its_fault(pems, monkeypatch, chain, key, message):
    monkeypatch.chdir(pems)
    with pytest.raises(StartupError, match=message):
        tls_context(ServerConfig(ssl_certfile=chain, ssl_keyfile=key))


def test_a_key_may_come_through_a_pipe(pems):
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as pipe:
        pipe.write((pems / "key").read_bytes())
    with os.fdopen(reading):
        config = ServerConfig(ssl_certfile=f"{pems}/chain", ssl_keyfile=f"/dev/fd/{reading}")
        assert tls_context(config)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_a_listener_for_both_families_knows_a_proxy_by_its_ipv4_address(tiny):
    flags = "--host", "::", "--api-key", "secret", "--threads", 1
    env = {"FORWARDED_ALLOW_IPS": "127.0.0.2, 127.0.1.0/24, nginx"}
    with serve(tiny, *flags, env=env, wait=False) as server:
        url = f"http://127.0.0.1:{server.http.base_url.port}/version"
        for proxy, is_trusted in (("127.0.0.2", True), ("127.0.1.9", True), ("127.0.0.3", False)):
            with httpx.Client(transport=httpx.HTTPTransport(local_address=proxy)) as client:
                client.get(url, headers={"X-Forwarded-For": f"behind-{proxy}"}, timeout=120)
            wanted = f"INFO behind-{proxy}:" if is_trusted else f"INFO ::ffff:{proxy}:"
            eventually(lambda wanted=wanted: wanted in server.log())
        assert "FORWARDED_ALLOW_IPS matches no proxy: 'nginx'" in server.log()


def test_only_an_allowed_site_may_call_and_it_can_read_a_refusal(secured, server):
    def allowed(running, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        reply = running.http.options("/v1/chat/completions", headers=asking)
        return reply.is_success and reply.headers["access-control-allow-origin"] == origin

    assert allowed(secured, SITE)
    assert not allowed(secured, "https://other.example") and not allowed(server, SITE)
    refusal = secured.http.get("/v1/models", headers={"Origin": SITE})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, SITE)


def test_only_an_abandoned_socket_is_replaced(tmp_path):
    config = ServerConfig(uds=str(tmp_path / "socket"))
    with closing(listen(config)), pytest.raises(StartupError, match="already in use"):
        listen(config)
    with closing(listen(config)), socket.socket(socket.AF_UNIX) as client:
        client.connect(config.uds)
    (tmp_path / "notes").write_text("kept")
    with pytest.raises(StartupError, match="already in use"):
        listen(ServerConfig(uds=str(tmp_path / "notes")))
    assert (tmp_path / "notes").read_text() == "kept"


def test_origins_may_be_a_list_in_a_config_file(tmp_path):
    (tmp_path / "serve.yaml").write_text("allowed-origins: [a, b]\nallowed-methods: ['*']")
    config = read_settings(["m", "--config", f"{tmp_path}/serve.yaml"]).server
    assert (config.allowed_origins, config.allowed_methods) == (("a", "b"), ("*",))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--ssl-certfile absent.pem", "cannot read absent.pem: No such file"),
        (f"--ssl-certfile {__file__}", "as a PEM certificate"),
        ("--ssl-keyfile key.pem", "need --ssl-certfile"),
        ("--ssl-certfile a.pem --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--allowed-origins [a]", "must be a JSON list of strings"),
        ("--root-path //a/../{b}", "must be a path"),
        ("--watermark 0.1", "--watermark is a flag of vLLM's"),
        ("--no-enable-eplb", "is a flag of vLLM's"),
        ("-n 2", "-n is a flag of vLLM's"),
    ],
)
def test_a_dry_run_names_what_is_wrong(flags, message, capsys):
    assert main(["serve", "absent", "--dry-run", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_logging_level_that_does_not_exist_is_named(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "loud")
    assert main(["serve", "absent"]) == 1
    assert "VLLM_LOGGING_LEVEL must be one of DEBUG" in capsys.readouterr().err
