from tests.support.server import eventually, serve
from tests.support.tiny import token_ids


def ask(server, **fields):
    reply = server.complete(prompt=token_ids(200), logprobs=1, **fields)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_pages_on_disk_outlive_the_server_and_its_worker(tiny, tmp_path):
    flags = "--threads", 1, "--kv-cache-dir", tmp_path, "--kv-offloading-size", 0.1
    with serve(tiny, *flags) as server:
        wanted, cached = ask(server)
        assert cached == 0
        server.process.terminate()
        server.process.wait(60)
    with serve(tiny, *flags) as server:
        assert ask(server) == (wanted, 192)
        (worker,) = server.workers()
        worker.kill()
        eventually(lambda: server.metric("stanchion:worker_restarts_total"))
        assert ask(server) == (wanted, 192)
        assert ask(server, cache_salt="another tenant") == (wanted, 0)
        assert server.metric("vllm:external_prefix_cache_hits_total") == 2 * 192
        assert server.metric("vllm:external_prefix_cache_queries_total") == 3 * 200
        assert server.metric("vllm:kv_offload_load_bytes_total") > 0
