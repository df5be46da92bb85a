"""The Python interface, shaped like vLLM's `LLM`."""

import asyncio
import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from stanchion.engine.admission import Job, Options
from stanchion.engine.engine import Engine
from stanchion.engine.generation import Delta
from stanchion.engine.logprobs import ranked, ranked_prompt
from stanchion.launch import launch
from stanchion.text.template import Chat, ChatTemplate
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.config import EngineConfig
from stanchion.types.errors import InvalidRequestError, RequestError, UnavailableError
from stanchion.types.outputs import CompletionOutput, RequestOutput
from stanchion.types.sampling import SamplingParams

T = TypeVar("T")
Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Progress = bool | Callable[..., Any]

# vLLM's arguments that cannot change a result here.
IGNORED_ARGUMENTS = frozenset({"trust_remote_code", "disable_log_stats"})
WIND_DOWN_SECONDS = 15


class LLM:
    """Runs a model in a child process. The keyword arguments are the server's flags."""

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **settings: Any):
        given = {k: v for k, v in settings.items() if v is not None and k not in IGNORED_ARGUMENTS}
        if unknown := given.keys() - {field.name for field in dataclasses.fields(EngineConfig)}:
            raise TypeError(f"LLM does not support the argument {min(unknown)}")
        config = EngineConfig(model=os.fspath(model), seed=seed, **given)
        self._background = Background()
        self._close = weakref.finalize(self, self._background.close)
        self._engine = self._background.start(config)
        self._request_ids = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """End the worker now, and not when this object is collected."""
        self._close()

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._engine.text.sampling_defaults)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order.

        A bad prompt raises ValueError before any runs. One that fails while it runs gets the
        finish reason "error", and the others finish.
        """
        is_one = isinstance(prompts, str | Mapping) or (len(prompts) and type(prompts[0]) is int)
        listed: list[Any] = [prompts] if is_one else list(prompts)
        inputs = []
        for prompt, rank in zip(listed, _each("priority", priority, 0, len(listed)), strict=True):
            fields = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
            for name in ("multi_modal_data", "prompt_embeds"):
                if fields.get(name) is not None:
                    raise InvalidRequestError(f"{name} is not supported", name)
            content = fields.get("prompt_token_ids", fields.get("prompt"))
            inputs.append((content, Options(cache_salt=fields.get("cache_salt"), priority=rank)))
        return self._run(inputs, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        text = self._engine.text
        template = text.template
        if chat_template is not None:
            template = ChatTemplate({"default": chat_template}, text.tokenizer.special_tokens)
        is_list = len(messages) and isinstance(messages[0], list | tuple)
        variables = chat_template_kwargs or {}
        prompts = [
            template.render(
                Chat(turns, tools, None, add_generation_prompt, continue_final_message, variables)
            )
            for turns in (messages if is_list else [messages])
        ]
        options = Options("messages", add_special_tokens=False)
        return self._run([(prompt, options) for prompt in prompts], sampling_params, use_tqdm)

    def _run(
        self, inputs: list[tuple[object, Options]], given: Params, progress: Progress
    ) -> list[RequestOutput]:
        params = _each("sampling_params", given, self.get_default_sampling_params(), len(inputs))
        jobs: list[Job] = []
        for index, (prompt, options) in enumerate(inputs):
            try:
                jobs += self._engine.admission.admit([prompt], params[index], options)
                if grammar := jobs[-1].grammar:
                    grammar.compile()
            except InvalidRequestError as error:
                raise InvalidRequestError(f"prompt {index}: {error}", error.param) from None
        make_bar = progress if callable(progress) else tqdm
        with make_bar(total=len(jobs), desc="Processed prompts", disable=not progress) as bar:

            async def complete_all() -> list[RequestOutput]:
                return await asyncio.gather(*(self._complete(job, bar.update) for job in jobs))

            return self._background.call(complete_all())

    async def _complete(self, job: Job, on_done: Callable[[], object]) -> RequestOutput:
        request_id, error = str(next(self._request_ids)), None
        with self._engine.submit([job]) as reply:
            choices = reply.empty_choices()
            try:
                async for delta in reply:
                    choices[delta.index].extend(delta)
            except RequestError as failure:
                error = str(failure)
        on_done()
        tokenizer = self._engine.text.tokenizer if job.params.detokenize else None
        is_scored = job.params.prompt_logprobs is not None
        return RequestOutput(
            request_id=request_id,
            prompt=job.text,
            prompt_token_ids=list(job.prompt),
            prompt_logprobs=ranked_prompt(choices[0], tokenizer) if is_scored else None,
            outputs=[_completion(choice, tokenizer) for choice in choices],
            num_cached_tokens=choices[0].cached_tokens,
            error=error,
        )


class Background:
    """An engine on an event loop in its own thread, which works inside a notebook's loop too."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._engine: Engine | None = None
        self._closing, self._is_closed = threading.RLock(), False
        self._thread = threading.Thread(target=self._serve, name="stanchion", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        self._loop.run_forever()
        if self._engine is not None:
            self._loop.run_until_complete(self._engine.stop())
        # Each call that is left ends by itself now, and another thread may be waiting for it.
        if left := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(left, timeout=WIND_DOWN_SECONDS))
        self._loop.close()

    def start(self, config: EngineConfig) -> Engine:
        self._engine = self.call(launch(config))
        return self._engine

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._closing:
            if self._is_closed:
                coroutine.close()
                raise UnavailableError("this LLM has been shut down")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, stop what was asked for

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:  # the collector runs on any thread
            self._thread.join()


def _each(name: str, given: T | Sequence[T] | None, default: T, count: int) -> list[T]:
    if not isinstance(given, Sequence):
        return [default if given is None else given] * count
    if len(given) != count:
        raise InvalidRequestError(f"{name} has {len(given)} items for {count} prompts", name)
    return list(given)


def _completion(choice: Delta, tokenizer: Tokenizer | None) -> CompletionOutput:
    is_scored = choice.job.params.logprobs is not None
    return CompletionOutput(
        index=choice.index,
        text=choice.text,
        token_ids=[drawn.token for drawn in choice.tokens],
        cumulative_logprob=sum(drawn.logprob for drawn in choice.tokens) if is_scored else None,
        logprobs=[ranked(drawn, tokenizer) for drawn in choice.tokens] if is_scored else None,
        finish_reason=choice.finish_reason or "error",
        stop_reason=choice.stop_reason,
    )
