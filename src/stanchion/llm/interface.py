"""`LLM`: a model for scripts, with no server."""

import os
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, Self, TypeVar

from stanchion.api.pooling.tasks import Scores, Vectors
from stanchion.api.service import Service
from stanchion.cli.logs import LEVEL, set_up_logging
from stanchion.engine.admission import Job, Options
from stanchion.llm.arguments import EngineArgs, read_arguments
from stanchion.llm.background import Background
from stanchion.llm.images import fetched, with_images
from stanchion.llm.jobs import Jobs, Progress
from stanchion.llm.outputs import Finished, request_output
from stanchion.llm.tokenizer import Conversation, ScriptTokenizer, conversations, format_for, plain
from stanchion.llm.vectors import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    pooling_output,
    score_outputs,
    vector_of,
)
from stanchion.text.chat import Chat, overlay
from stanchion.text.formats.plan import ReplyPlan
from stanchion.types import checks
from stanchion.types.adapters import Adapter, LoRARequest
from stanchion.types.errors import InvalidRequestError
from stanchion.types.outputs import RequestOutput
from stanchion.types.pooling import PoolingParams, Task
from stanchion.types.sampling import SamplingParams

T = TypeVar("T")
Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
Pooling = PoolingParams | Sequence[PoolingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """Runs a model in a child process. The keyword arguments are the server's flags."""

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **arguments: Any):
        settings = read_arguments({"model": os.fspath(model), "seed": seed, **arguments})
        if LEVEL in os.environ:  # else the log is the calling program's to set up
            set_up_logging()
        settings.log_notices()
        self._background = Background()
        self._close = weakref.finalize(self, self._background.close)
        self._engine = self._background.start(settings.engine)
        self._service = Service(self._engine, settings.server)
        self._jobs = Jobs(self._service, self._background)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """End the worker now, and not when this object is collected."""
        self._close()

    def reset_prefix_cache(self) -> bool:
        """It always succeeds, even while prompts run."""
        self._background.call(self._engine.reset_prefix_cache())
        return True

    def sleep(self, level: int = 1) -> None:
        """End the workers, which frees all their memory at any level."""
        self._background.call(self._engine.sleep())

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Load the weights and make the cache again, whichever of them `tags` names."""
        self._background.call(self._engine.wake_up())

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._service.model.sampling_defaults)

    def get_tokenizer(self) -> ScriptTokenizer:
        return ScriptTokenizer(self._service.model)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: Loras = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order.

        A bad prompt raises ValueError before any runs. One that fails while it runs gets the
        finish reason "error", and the others finish.
        """
        listed, inputs = _listed(prompts), []
        for index, rank in enumerate(_each("priority", priority, 0, len(listed))):
            with _blaming(index):
                inputs.append(self._read_prompt(listed[index], rank))
        return self._run(inputs, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        *,
        lora_request: Loras = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        self._engine.admission.expect_generation()
        model = self._service.model
        chat_format = format_for(model, chat_template)
        variables = overlay(model.config.default_chat_template_kwargs, chat_template_kwargs or {})
        ending, inputs = (add_generation_prompt, continue_final_message), []
        for index, turns in enumerate(conversations(messages)):
            with _blaming(index):
                turns = fetched(model, turns, self._background)
                chat = Chat(turns, tools, None, *ending, variables)
                prompt = chat_format.render(chat, model.placeholder)
                content = model.with_images(prompt, False, mm_processor_kwargs) or prompt.text
            raw = ReplyPlan(is_new_turn=prompt.plan.is_new_turn)
            inputs.append((content, Options("messages", add_special_tokens=False, plan=raw)))
        return self._run(inputs, sampling_params, lora_request, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: Pooling = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        lora_request: Loras = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """One output for each prompt, in order. Errors are as in `generate`."""
        pooled = self._pool(
            "embed", prompts, pooling_params, truncate_prompt_tokens, lora_request, use_tqdm
        )
        return [pooling_output(EmbeddingOutput(vector), done) for vector, done in pooled]

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: Pooling = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        lora_request: Loras = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        pooled = self._pool(
            "classify", prompts, pooling_params, truncate_prompt_tokens, lora_request, use_tqdm
        )
        return [pooling_output(ClassificationOutput(vector), done) for vector, done in pooled]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        lora_request: LoRARequest | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """One output for each document: against the one query, or against its own."""
        params = _truncating(pooling_params or PoolingParams(), truncate_prompt_tokens)
        sides = _listed(queries), _listed(documents)
        options = Options("documents", adapter=self._adapters(lora_request, 1)[0])
        task = Scores(self._service.model.pooling, *sides, params, options)
        return score_outputs(task, self._jobs.finish(task.jobs, use_tqdm))

    def _pool(
        self,
        task: Task,
        prompts: Prompt | Sequence[Prompt],
        given: Pooling,
        keep: int | None,
        loras: Loras,
        progress: Progress,
    ) -> list[tuple[list[float], Finished]]:
        admission, listed, tasks = self._service.model.pooling, _listed(prompts), []
        admission.expect(task)
        adapters = self._adapters(loras, len(listed))
        for index, params in enumerate(
            _each("pooling_params", given, PoolingParams(), len(listed))
        ):
            with _blaming(index):
                content, options = self._read_prompt(listed[index], 0)
                options = replace(options, adapter=adapters[index])
                tasks.append(Vectors(admission, [content], _truncating(params, keep), options))
        finished = self._jobs.finish([own.jobs[0] for own in tasks], progress)
        return [(vector_of(own, done), done) for own, done in zip(tasks, finished, strict=True)]

    def _read_prompt(self, prompt: Prompt, priority: int) -> tuple[object, Options]:
        fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        if fields.get("prompt_embeds") is not None:
            raise InvalidRequestError("prompt_embeds is not supported", "prompt_embeds")
        ids = fields.get("prompt_token_ids")
        given = plain(fields.get("prompt") if ids is None else ids)
        if isinstance(given, bytes) or not isinstance(given, Collection):
            wanted = "a string, token ids, or a dict with prompt or prompt_token_ids"
            raise checks.refuse("prompt", wanted, prompt)
        content = with_images(self._service.model, given, fields)
        return content, Options(cache_salt=fields.get("cache_salt"), priority=priority)

    def _run(
        self,
        inputs: Sequence[tuple[object, Options]],
        given: Params,
        loras: Loras,
        progress: Progress,
    ) -> list[RequestOutput]:
        params = _each("sampling_params", given, self.get_default_sampling_params(), len(inputs))
        adapters = self._adapters(loras, len(inputs))
        jobs: list[Job] = []
        for index, (prompt, options) in enumerate(inputs):
            with _blaming(index):
                options = replace(options, adapter=adapters[index])
                own = _expect("sampling_params", params[index], SamplingParams)
                jobs += self._engine.admission.admit([prompt], own, options)
                self._service.bytes_for(jobs[-1:])  # refuses one that can never fit
                if grammar := jobs[-1].grammar:
                    grammar.check()
        tokenizer = self._engine.text.tokenizer
        return [request_output(done, tokenizer) for done in self._jobs.finish(jobs, progress)]

    def _adapters(self, given: Loras, count: int) -> list[Adapter | None]:
        requests, find = _each("lora_request", given, None, count), self._engine.adapters.requested
        found = {one: None if one is None else find(one) for one in dict.fromkeys(requests)}
        return [found[request] for request in requests]


def _listed(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(plain(prompts))
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def _expect(name: str, given: object, kind: type[T]) -> T:
    if not isinstance(given, kind):
        raise checks.refuse(name, f"a {kind.__name__}", given)
    return given


def _truncating(params: PoolingParams, keep: int | None) -> PoolingParams:
    params = _expect("pooling_params", params, PoolingParams)
    return params if keep is None else replace(params, truncate_prompt_tokens=keep)


@contextmanager
def _blaming(index: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"prompt {index}: {error}", error.param) from None


def _each(name: str, given: T | Sequence[T] | None, default: T, count: int) -> list[T]:
    if not isinstance(given, Sequence):
        return [default if given is None else given] * count
    if len(given) != count:
        raise InvalidRequestError(f"{name} has {len(given)} items for {count} prompts", name)
    return list(given)
