"""The one gate between every route and the scheduler. What passes it can be run to its end."""

import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stanchion.core.constraints import BadWords, MinTokens, OnlyTokens, bit_set
from stanchion.engine.model import ModelText
from stanchion.text.grammar import FollowsGrammar, Grammar, GrammarCompiler
from stanchion.text.layout import MARKS, PLAIN, Layout
from stanchion.text.reasoning import ThinkingBudget
from stanchion.text.rules import rules_for
from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError
from stanchion.types.request import Constraint, Request
from stanchion.types.sampling import SamplingParams
from stanchion.types.step import Sampler

CHARS_PER_TOKEN = 6  # above most texts' mean, so that a prompt that fits is tokenised once
CUT_MARGIN = 256  # tokens that cutting a text through a word might change


@dataclass(frozen=True, slots=True)
class Options:
    """What a caller may set beside the sampling parameters."""

    field: str = "prompt"  # to name in errors
    add_special_tokens: bool = True
    cache_salt: str | None = None
    priority: int = 0
    layout: Layout = PLAIN
    shape_field: str = "structured_outputs"  # to name in errors


@dataclass(frozen=True, slots=True)
class Job:
    """An admitted prompt, with a request for each of its choices.

    Its grammar, which the jobs of one admission share, must be compiled before it is submitted.
    """

    text: str | None  # None if it came as token ids, or was truncated
    prompt: Sequence[int]
    params: SamplingParams
    requests: list[Request]
    layout: Layout
    stop_strings: list[str]  # sorted
    skipped_tokens: frozenset[int]  # left out of its text
    grammar: Grammar | None


class Admission:
    """Holds no state but the source of seeds and a cache, so any thread may call it."""

    def __init__(
        self, text: ModelText, vocab_size: int, max_length: int, max_logprobs: int, seed: int | None
    ) -> None:
        self.vocab_size, self.max_length = vocab_size, max_length
        self._tokenizer = text.tokenizer
        self._eos_tokens = frozenset(token for token in text.eos_tokens if token < vocab_size)
        self._max_logprobs = vocab_size if max_logprobs == -1 else min(max_logprobs, vocab_size)
        self._seeds = random.Random(seed)
        self._hidden = text.tokenizer.special_ids - set(map(text.tokenizer.token_id, MARKS))
        eos = min(self._eos_tokens, default=0)
        self._grammars = GrammarCompiler(text.tokenizer, vocab_size, eos, self._hidden)

    def admit(
        self, prompts: Sequence[object], params: SamplingParams, options: Options
    ) -> list[Job]:
        """Each prompt is a string or token ids. Raises InvalidRequestError."""
        params = params.clone()  # a caller may have changed its fields since they were checked
        if len(prompts) * params.n > limits.MAX_CHOICES:
            problem = f"the number of prompts times n must be at most {limits.MAX_CHOICES}"
            raise InvalidRequestError(problem, "n")
        top = self.top_logprobs("logprobs", params.logprobs) or 0
        prompt_top = self.top_logprobs("prompt_logprobs", params.prompt_logprobs)
        salt, priority = _salt(options.cache_salt), checks.integer("priority", options.priority)
        layout, grammar = options.layout, self._grammar(params, options)
        stops = frozenset(self._ids("stop_token_ids", params.stop_token_ids or []))
        # Nothing can follow a finished grammar, so there ignore_eos only puts the end off.
        if grammar or not params.ignore_eos:
            stops |= self._eos_tokens
        shared, ends = self._constraints(params, stops, layout), bit_set(stops)
        skipped = self._hidden if grammar or layout != PLAIN else self._tokenizer.special_ids
        skipped = skipped if params.skip_special_tokens else frozenset()
        common, stop_strings = self._sampler(params), sorted(params.stop or [])
        if layout.calls and layout.calls.is_required:  # a call cut short would not fit its schema
            stop_strings = []

        def request(prompt: Sequence[int], max_tokens: int, seed: int, choice: int) -> Request:
            sampler = replace(common, seed=seed, choice=choice, prompt_length=len(prompt))
            own = [FollowsGrammar(grammar, ends, params.ignore_eos)] if grammar else []
            return Request(
                prompt, sampler, max_tokens, stops, (*shared, *own), top, prompt_top, salt, priority
            )

        jobs, total = [], 0
        for given in prompts:
            text, prompt = self._tokens(given, params, options)
            total += len(prompt) * params.n
            _check_total(total, prompt_top, options.field)
            max_tokens = self._room(len(prompt), params, options.field)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
            requests = [request(prompt, max_tokens, seed, choice) for choice in range(params.n)]
            jobs.append(Job(text, prompt, params, requests, layout, stop_strings, skipped, grammar))
        return jobs

    def top_logprobs(self, name: str, count: int | None) -> int | None:
        """Checks a count of top logprobs, in which -1 means the whole vocabulary."""
        if count is None:
            return None
        wanted = self.vocab_size if count == -1 else count
        if not 0 <= wanted <= self._max_logprobs:
            raise checks.refuse(name, f"from 0 to {self._max_logprobs} (--max-logprobs)", count)
        return wanted

    def _ids(self, name: str, ids: object) -> list[int]:
        return checks.token_ids(name, ids, self.vocab_size)

    def _sampler(self, params: SamplingParams) -> Sampler:
        bias = params.logit_bias or {}
        return Sampler(
            temperature=0.0 if params.is_greedy else params.temperature,
            top_k=params.top_k if 0 < params.top_k < self.vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            bias_ids=array("i", self._ids("logit_bias", list(bias))).tobytes(),
            bias_values=array("f", bias.values()).tobytes(),
        )

    def _grammar(self, params: SamplingParams, options: Options) -> Grammar | None:
        rules = rules_for(params.structured_outputs, options.layout, options.shape_field)
        if rules and not self._eos_tokens:
            problem = f"{rules.field} needs a model that has an end-of-sequence token"
            raise InvalidRequestError(problem, rules.field)
        return Grammar(self._grammars, rules) if rules else None

    def _constraints(
        self, params: SamplingParams, stop_tokens: frozenset[int], layout: Layout
    ) -> list[Constraint]:
        """Those that hold no state, which every choice can share."""
        constraints: list[Constraint] = []
        if layout.thinking_budget is not None:
            constraints.append(ThinkingBudget(self._tokenizer, layout.thinking_budget))
        if params.allowed_token_ids:
            constraints.append(OnlyTokens(self._ids("allowed_token_ids", params.allowed_token_ids)))
        if params.min_tokens and stop_tokens:
            constraints.append(MinTokens(params.min_tokens, stop_tokens))
        if params.bad_words:
            # A word is other tokens at the start of a text than after a space.
            bare = [word.lstrip() or word for word in params.bad_words]
            spellings = {*params.bad_words, *bare, *(f" {word}" for word in bare)}
            words = (self._tokenizer.encode(word, add_special_tokens=False) for word in spellings)
            constraints.append(BadWords(word for word in words if word))
        return constraints

    def _tokens(
        self, given: object, params: SamplingParams, options: Options
    ) -> tuple[str | None, "array[int]"]:
        keep = self._kept_tokens(params)
        side = params.truncation_side or self._tokenizer.config.get("truncation_side", "left")
        text = given if isinstance(given, str) else None
        if text is not None:
            given, is_whole = self._encode_enough(checks.text(options.field, text), side, options)
            if not is_whole and keep is None:
                raise self._too_long(f"the prompt has {len(text)} characters", options.field)
        ids = checks.items(options.field, given)
        if keep is not None and len(ids) > keep:
            text, ids = None, ids[-keep:] if side == "left" else ids[:keep]
        if not ids:
            problem = f"{options.field} is empty: it must give at least one token"
            raise InvalidRequestError(problem, options.field)
        self._room(len(ids), params, options.field)
        return text, array("i", self._ids(options.field, ids))

    def _encode_enough(self, text: str, side: str, options: Options) -> tuple[list[int], bool]:
        """Its tokens, or those of its kept end if that alone overflows; and whether it is whole.

        Tokenising takes a hundred times a text's size in memory, so the context must bound it.
        """
        enough = self.max_length + CUT_MARGIN
        size = CHARS_PER_TOKEN * enough
        while True:
            part = text[-size:] if side == "left" else text[:size]
            ids = self._tokenizer.encode(part, options.add_special_tokens)
            if size >= len(text) or len(ids) > enough:
                return ids, size >= len(text)
            size *= 2

    def _kept_tokens(self, params: SamplingParams) -> int | None:
        if params.truncate_prompt_tokens == -1:
            return max(1, self.max_length - (params.max_tokens or 1))
        if params.truncate_prompt_tokens is None:
            return None
        return checks.integer(
            "truncate_prompt_tokens", params.truncate_prompt_tokens, 1, self.max_length
        )

    def _room(self, prompt_length: int, params: SamplingParams, field: str) -> int:
        """How many tokens may be generated."""
        wanted = self.max_length if params.max_tokens is None else params.max_tokens
        if wanted == 0 and params.prompt_logprobs is None:
            raise checks.refuse("max_tokens", "at least 1, unless the prompt is being scored", 0)
        if wanted > self.max_length:
            raise self._too_long(f"max_tokens is {wanted}", "max_tokens")
        if prompt_length + min(wanted, 1) > self.max_length:
            raise self._too_long(f"the prompt has {prompt_length} tokens", field)
        return min(wanted, self.max_length - prompt_length)

    def _too_long(self, cause: str, field: str) -> InvalidRequestError:
        # Clients match on both "maximum context length is N tokens" and the code.
        return InvalidRequestError(
            f"This model's maximum context length is {self.max_length} tokens, for the prompt "
            f"and the reply together, but {cause} (context_length_exceeded)",
            field,
        )


def _salt(salt: str | None) -> bytes:
    if salt is None:
        return b""
    if not 0 < len(checks.text("cache_salt", salt)) <= limits.MAX_PHRASE_CHARS:
        raise checks.refuse("cache_salt", f"1 to {limits.MAX_PHRASE_CHARS} characters long", salt)
    return salt.encode()


def _check_total(tokens: int, prompt_top: int | None, field: str) -> None:
    if tokens > limits.MAX_PROMPT_TOKENS:
        problem = f"the prompts times n hold more than {limits.MAX_PROMPT_TOKENS} tokens"
        raise InvalidRequestError(problem, field)
    if prompt_top is not None and tokens * (prompt_top + 1) > limits.MAX_PROMPT_LOGPROBS:
        problem = f"the request asks for more than {limits.MAX_PROMPT_LOGPROBS} prompt logprobs"
        raise InvalidRequestError(problem, "prompt_logprobs")
