"""`stanchion bench serve`: a load of random prompts against any OpenAI-compatible server."""

import json
import math
import random
import signal
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from stanchion.checkpoint import hub
from stanchion.cli.bench_report import Timing, summarise, table
from stanchion.cli.client import ApiClient, Json, ServerError
from stanchion.cli.foreign import FOREIGN_TO_BENCH
from stanchion.cli.parsing import Flag, Parser
from stanchion.cli.values import count, integer, number, one_of, size, switch
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.errors import CommandError, StartupError

ROUTES = {
    "vllm": "/v1/completions",
    "openai": "/v1/completions",
    "openai-chat": "/v1/chat/completions",
}
FLAGS = {
    "server": [
        Flag("backend", one_of(*ROUTES), "vllm or openai for completions, or openai-chat"),
        Flag("host", str, "(default: 127.0.0.1)"),
        Flag("port", integer, "(default: 8000)"),
        Flag("base-url", str, "in place of the host and the port"),
        Flag("endpoint", str, "the route (default: the back end's)"),
        Flag("model", str, "names the tokenizer (default: the server's first model)"),
        Flag("tokenizer", str, "take the tokenizer from this model instead"),
        Flag("served-model-name", str, "the model's name in requests (default: --model)"),
    ],
    "load": [
        Flag("dataset-name", one_of("random"), "random"),
        Flag("num-prompts", count, "(default: 1000)"),
        Flag("random-input-len", count, "tokens in a prompt (default: 1024)"),
        Flag("random-prefix-len", size, "more tokens, which start every prompt (default: 0)"),
        Flag("random-output-len", count, "tokens in a reply (default: 128)"),
        Flag("request-rate", number, "a second, at random times (default: all at once)"),
        Flag("max-concurrency", count, "requests in flight (default: no limit)"),
        Flag("ignore-eos", switch, "make every reply its full length (default: on)"),
        Flag("temperature", number, "(default: 0)"),
        Flag("seed", integer, "of the prompts and their times (default: 0)"),
    ],
    "results": [
        Flag("save-result", switch, "also write the figures as JSON"),
        Flag("result-dir", str, "(default: the current folder)"),
        Flag("result-filename", str, "(default: named for the time); implies --save-result"),
        Flag("disable-tqdm", switch, "show no progress"),
    ],
}
WITHOUT_EFFECT = Flag("trust-remote-code", switch, "")
FITTING_ROUNDS = 10


@dataclass(slots=True)
class Plan:
    backend: str = "vllm"
    host: str = "127.0.0.1"
    port: int = 8000
    base_url: str = ""
    endpoint: str = ""
    model: str = ""
    tokenizer: str = ""
    served_model_name: str = ""
    dataset_name: str = "random"
    num_prompts: int = 1000
    random_input_len: int = 1024
    random_prefix_len: int = 0
    random_output_len: int = 128
    request_rate: float = math.inf
    max_concurrency: int | None = None
    ignore_eos: bool = True
    temperature: float = 0.0
    seed: int = 0
    save_result: bool = False
    result_dir: str = "."
    result_filename: str = ""
    disable_tqdm: bool = False


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        "bench serve [flags]", FLAGS, [WITHOUT_EFFECT], positional="kind", foreign=FOREIGN_TO_BENCH
    )
    values = parser.parse(arguments)
    values.pop(WITHOUT_EFFECT.key, None)
    if values.pop("kind", None) != "serve":
        raise StartupError(f"there is one benchmark: stanchion {parser.usage}")
    plan = Plan(**values)
    if not plan.request_rate:
        raise StartupError("--request-rate must be above 0")
    host = f"[{plan.host}]" if ":" in plan.host else plan.host
    client = ApiClient(plan.base_url or f"http://{host}:{plan.port}", None)
    if not plan.model:
        card = client.first_model()
        plan.model = card.get("root") or card["id"]
        plan.served_model_name = plan.served_model_name or card["id"]
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the threads would outlast an exception
    figures = _run(plan, client)
    print(table(figures))
    if plan.save_result or plan.result_filename:
        _save(plan, figures)
    return 1 if figures["failed"] else 0


def random_prompts(tokenizer: Tokenizer, plan: Plan) -> list[tuple[str, int]]:
    """Runs of consecutive token ids, as text, each with its length in tokens."""
    chance = random.Random(plan.seed)
    ordinary = (token for token in range(tokenizer.size) if token not in tokenizer.special_ids)
    plain = [token for token in ordinary if "\ufffd" not in tokenizer.token_text(token)]

    def run(length: int) -> list[int]:
        start = chance.randrange(len(plain))
        return [plain[(start + i) % len(plain)] for i in range(length)]

    prefix, prompts = run(plan.random_prefix_len), []
    wanted = plan.random_prefix_len + plan.random_input_len
    for _ in range(plan.num_prompts):
        tokens = prefix + run(plan.random_input_len)
        # Text does not tokenise back into the ids that it came from.
        for _ in range(FITTING_ROUNDS):
            text = tokenizer.decode(tokens[:wanted] + run(wanted - len(tokens)))
            tokens = tokenizer.encode(text, add_special_tokens=False)
            if len(tokens) == wanted:
                break
        prompts.append((text, len(tokens)))
    return prompts


def _run(plan: Plan, client: ApiClient) -> Json:
    tokenizer = Tokenizer(hub.tokenizer_folder(plan.tokenizer or plan.model, None, None))
    prompts = random_prompts(tokenizer, plan)
    if error := _send(plan, client, *prompts[0], max_tokens=1).error:
        raise ServerError(f"a test request failed: {error}")
    chance, futures = random.Random(plan.seed), []
    with (
        tqdm(total=len(prompts), unit="request", disable=plan.disable_tqdm) as progress,
        ThreadPoolExecutor(plan.max_concurrency or len(prompts)) as pool,
    ):
        start = due = time.perf_counter()
        for prompt in prompts:
            time.sleep(max(0, due - time.perf_counter()))
            futures.append(pool.submit(_send, plan, client, *prompt, plan.random_output_len))
            futures[-1].add_done_callback(lambda _: progress.update())
            due += chance.expovariate(plan.request_rate)
    return summarise([future.result() for future in futures], time.perf_counter() - start)


def _send(plan: Plan, client: ApiClient, prompt: str, length: int, max_tokens: int) -> Timing:
    body: Json = {
        "model": plan.served_model_name or plan.model,
        "max_tokens": max_tokens,
        "temperature": plan.temperature,
        "stream_options": {"include_usage": True},
    }
    body |= {"ignore_eos": True} if plan.ignore_eos else {}
    is_chat = plan.backend == "openai-chat"
    body |= {"messages": [{"role": "user", "content": prompt}]} if is_chat else {"prompt": prompt}
    usage: Json = {}
    timing, start = Timing(length), time.perf_counter()
    try:
        for event in client.stream(plan.endpoint or ROUTES[plan.backend], body):
            if any(map(_brings_tokens, event.get("choices") or ())):
                timing.arrivals.append(time.perf_counter() - start)
            usage = event.get("usage") or usage
    except ServerError as error:
        timing.error = str(error)
    if not timing.arrivals:
        timing.error = timing.error or "the reply held no tokens"
    timing.input_tokens = usage.get("prompt_tokens", length)
    timing.output_tokens = usage.get("completion_tokens", len(timing.arrivals))
    return timing


def _brings_tokens(choice: Json) -> bool:
    """A token may have no text, but a chat's opening and an empty closing delta are not tokens."""
    if "delta" not in choice:
        return True
    delta = choice["delta"] or {}
    return any(value for key, value in delta.items() if key != "role") or (
        "content" in delta and not delta.get("role")
    )


def _save(plan: Plan, figures: Json) -> None:
    path = Path(plan.result_dir, plan.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json"))
    rate = {"request_rate": "inf"} if math.isinf(plan.request_rate) else {}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(plan) | rate | figures, indent=2) + "\n")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    print(f"Saved {path}")
