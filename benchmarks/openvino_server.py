"""Answers the race's completions with OpenVINO GenAI. It runs in the peer's own environment.

python openvino_server.py FOLDER PORT

It has continuous batching, the prefix cache and otherwise its defaults. It neither streams nor
detokenises, which favours it.
"""

import itertools
import json
import queue
import sys
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openvino
import openvino_genai as genai

CACHE_GIGABYTES = 2
waiting = queue.SimpleQueue()  # of a request's body, and the future of its number of tokens


class Completions(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send("")

    def do_POST(self):
        body, tokens = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), Future()
        waiting.put((body, tokens))
        self._send(f"data: {json.dumps({'usage': {'completion_tokens': tokens.result()}})}\n\n")

    def _send(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def generate(pipeline):
    numbers, running = itertools.count(), {}
    while True:
        for _ in range(waiting.qsize() if running else 1):
            body, tokens = waiting.get()
            sampling = {name: body[name] for name in ("temperature", "top_k", "top_p")}
            config = genai.GenerationConfig(
                max_new_tokens=body["max_tokens"], ignore_eos=True, do_sample=True, **sampling
            )
            prompt = openvino.Tensor(np.int64([body["prompt"]]))
            running[tokens] = pipeline.add_request(next(numbers), prompt, config)
        pipeline.step()
        for tokens in list(running):
            if running[tokens].get_status() != genai.GenerationStatus.RUNNING:
                tokens.set_result(len(running.pop(tokens).read_all()[0].generated_ids))


if __name__ == "__main__":
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = CACHE_GIGABYTES, True
    pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU")
    server = Server(("127.0.0.1", int(sys.argv[2])), Completions)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    generate(pipeline)
