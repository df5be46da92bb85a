"""Starts a server on loopback and talks to it as a client would."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parents[1]
STANCHION = (sys.executable, "-m", "stanchion")
SERVE = (*STANCHION, "serve")
NGRAM = (
    "--speculative-config",
    '{"method":"ngram","num_speculative_tokens":4,"prompt_lookup_min":1,"prompt_lookup_max":3}',
)


def eventually(condition, seconds=60):
    """Waits for the condition and returns its value. The limit only keeps a failure finite."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path

    def connect(self):
        def address():
            assert self.process.poll() is None, self.log()
            return re.search(r"Listening on (\S+)", self.log())

        self.url = eventually(address)[1]
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, limits=limits)

    def openai(self):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", http_client=self.http, max_retries=0
        )

    def log(self):
        return self._log_path.read_text()

    def status(self, path):
        with suppress(httpx.TransportError):
            return self.http.get(path).status_code
        assert self.process.poll() is None, self.log()
        return None

    def post(self, path, /, **body):
        """Sends ASCII escapes, so that lone surrogates and NaN reach the server."""
        headers = {"Content-Type": "application/json"}
        return self.http.post(path, content=json.dumps(body), headers=headers)

    def ok(self, path, /, **body):
        reply = self.post(path, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def send(self, path, /, **body):
        """Returns the connection, with nothing read."""
        data, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((self.http.base_url.host, self.http.base_url.port))
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def try_complete(self, **fields):
        return self.post("/v1/completions", **_completion(fields))

    def complete(self, **fields):
        return self.ok("/v1/completions", **_completion(fields))

    def choice(self, **fields):
        return self.complete(**fields)["choices"][0]

    def choices_at_once(self, requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda request: self.choice(**request), requests))

    def events(self, path, /, **body):
        with self.http.stream("POST", path, json=body | {"stream": True}) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])

    def stream(self, **fields):
        return self.events("/v1/completions", **_completion(fields))

    def metric(self, name):
        """The sum of its series."""
        lines = self.http.get("/metrics").text.splitlines()
        values = [line.split()[-1] for line in lines if line.startswith((name + "{", name + " "))]
        assert values, f"there is no metric {name}"
        return sum(map(float, values))

    def peak_bytes(self):
        """Of the server's own process."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    def workers(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def _completion(fields):
    return {"prompt": "The ferry", "max_tokens": 8, "temperature": 0} | fields


@contextmanager
def serve(model, *flags, command=SERVE, env=None, wait=True):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, str(model), *map(str, flags), "--port", "0"],
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env=os.environ | (env or {}),
        )
        server = Server(process, Path(log.name))
        try:
            server.connect()
            with server.http:
                if wait:
                    eventually(lambda: server.status("/ready") == 200, 300)
                yield server
        finally:
            process.kill()
            process.wait()
            print(server.log()[-3000:])
