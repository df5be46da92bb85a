"""The one gate between every route and the scheduler. What passes it can be run to its end."""

import random
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from stanchion.core.constraints import BadWords, MinTokens, OnlyTokens, bit_set
from stanchion.core.keys import prompt_keys
from stanchion.engine.model import ModelText
from stanchion.text.detokenizer import TextRules
from stanchion.text.formats.budget import ThinkingBudget
from stanchion.text.formats.choice import mark_tokens
from stanchion.text.formats.plan import PLAIN, ReplyPlan
from stanchion.text.generation_config import Bans
from stanchion.text.grammar.compiler import Grammar, GrammarCompiler
from stanchion.text.grammar.masks import FollowsGrammar
from stanchion.text.grammar.rules import rules_for
from stanchion.types import checks, limits
from stanchion.types.adapters import Adapter
from stanchion.types.errors import ContextLengthError, InvalidRequestError
from stanchion.types.pictures import PixelSource, Placement
from stanchion.types.pooling import SERVED_BY
from stanchion.types.request import Constraint, Request
from stanchion.types.sampling import SamplingParams
from stanchion.types.step import Sampler
from stanchion.types.structured import JsonStyle

CHARS_PER_TOKEN = 6  # above most texts' mean, so that a prompt that fits is tokenised once
CUT_MARGIN = 256  # tokens that cutting a text through a word might change


@dataclass(frozen=True, slots=True)
class Options:
    """What a caller may set beside the sampling parameters."""

    field: str = "prompt"  # to name in errors
    add_special_tokens: bool = True
    cache_salt: str | None = None
    priority: int = 0
    plan: ReplyPlan = PLAIN
    shape_field: str = "structured_outputs"  # to name in errors
    adapter: Adapter | None = None


@dataclass(frozen=True, slots=True)
class Encoded:
    """A prompt that is more than its token ids. The other fields are `Request`'s and `Job`'s."""

    ids: Sequence[object]  # checked here, but never truncated: the other fields follow them
    joined: Sequence[tuple[int, int]] = ()
    coordinates: bytes = b""
    pictures: Sequence[Placement] = ()
    pixel_sources: Sequence[PixelSource] = ()


@dataclass(frozen=True, slots=True)
class Job:
    """An admitted prompt, and what its choices have in common.

    Its grammar, which the jobs of one admission share, must be compiled before it is submitted,
    and its pictures must have been given their pixels.
    """

    text: str | None  # None if it came as token ids, or was truncated
    prompt: Sequence[int]
    params: SamplingParams
    request: Request
    own_constraints: Callable[[], list[Constraint]]  # which hold one choice's state
    plan: ReplyPlan
    text_rules: TextRules
    grammar: Grammar | None
    vector_bytes: int = 0  # that a pooling model will answer with
    pixel_sources: Sequence[PixelSource] = ()

    def with_pixels(self, pixels: Mapping[bytes, bytes]) -> "Job":
        pictures = [
            replace(each, picture=replace(each.picture, pixels=pixels[each.picture.digest]))
            for each in self.request.pictures
        ]
        return replace(self, request=replace(self.request, pictures=pictures))

    def choice(self, index: int) -> Request:
        """Made only when its turn comes, so that it takes no memory before, nor after its end."""
        common = self.request
        constraints = (*common.constraints, *self.own_constraints())
        return replace(
            common, sampler=replace(common.sampler, choice=index), constraints=constraints
        )

    @property
    def skipped_tokens(self) -> frozenset[int]:
        """Those that are left out of its text."""
        return self.text_rules.skipped


class Admission:
    """Holds no state but the source of seeds and a cache, so any thread may call it."""

    def __init__(
        self,
        text: ModelText,
        vocab_size: int,
        max_length: int,
        max_logprobs: int,
        seed: int | None,
        stride: int,
        json_style: JsonStyle,
    ) -> None:
        self.vocab_size, self.max_length = vocab_size, max_length
        self._tokenizer, self._digest, self._stride = text.tokenizer, text.digest.encode(), stride
        self._eos_tokens = frozenset(token for token in text.eos_tokens if token < vocab_size)
        self._max_logprobs = vocab_size if max_logprobs == -1 else min(max_logprobs, vocab_size)
        self._bans = _bans(text.bans, vocab_size)
        self._seeds = random.Random(seed)
        self._hidden = text.tokenizer.special_ids - mark_tokens(text.tokenizer)
        eos = min(self._eos_tokens, default=0)
        self._grammars = GrammarCompiler(text.tokenizer, vocab_size, eos, self._hidden)
        self._pooling, self._json_style = text.pooling, json_style

    def admit(
        self, prompts: Sequence[object], params: SamplingParams, options: Options
    ) -> list[Job]:
        """Each prompt is a string, token ids or Encoded. Raises InvalidRequestError."""
        self.expect_generation()
        params = params.clone()  # a caller may have changed its fields since they were checked
        if len(prompts) * params.n > limits.MAX_CHOICES:
            problem = f"the number of prompts times n must be at most {limits.MAX_CHOICES}"
            raise InvalidRequestError(problem, "n")
        top = self.top_logprobs("logprobs", params.logprobs) or 0
        prompt_top = self.top_logprobs("prompt_logprobs", params.prompt_logprobs)
        salt = self.salt(options)
        priority = checks.integer("priority", options.priority)
        plan, grammar = options.plan, self._grammar(params, options)
        stops = frozenset(self._ids("stop_token_ids", params.stop_token_ids or []))
        # Nothing can follow a finished grammar, so there ignore_eos only puts the end off.
        if grammar or not params.ignore_eos:
            stops |= self._eos_tokens | self._format_stops(plan)
        shared, ends = tuple(self._constraints(params, stops)), bit_set(stops)
        common, text_rules = self._sampler(params), self._text_rules(params, plan, bool(grammar))

        def own_constraints() -> list[Constraint]:
            follows = [FollowsGrammar(grammar, ends, params.ignore_eos)] if grammar else []
            return [*self._budget(plan), *follows]

        jobs, total = [], 0
        for given in prompts:
            text, encoded = self._encode(given, params, options)
            room = self._room(len(encoded.ids), params, options.field)
            prompt = array("i", self._ids(options.field, encoded.ids))
            total += len(prompt) * params.n
            check_total(total, prompt_top, options.field)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
            sampler = replace(common, seed=seed, prompt_length=len(prompt))
            request = Request(prompt, sampler, room, stops, shared, top, prompt_top, salt, priority)
            request = self.keyed(request, prompt, encoded, options.adapter)
            job = Job(text, prompt, params, request, own_constraints, plan, text_rules, grammar)
            jobs.append(replace(job, pixel_sources=encoded.pixel_sources))
        return jobs

    def expect_generation(self) -> None:
        if self._pooling:
            routes = SERVED_BY[self._pooling.pooler.task]
            raise InvalidRequestError(f"this model gives vectors, not text; use {routes}", "model")

    def salt(self, options: Options) -> bytes:
        return self._digest + _salt(options.cache_salt)

    def keyed(
        self, request: Request, prompt: "array[int]", encoded: Encoded, adapter: Adapter | None
    ) -> Request:
        joined, pictures = encoded.joined, encoded.pictures
        keys = prompt_keys(
            prompt, request.salt, self._stride, adapter=adapter, pictures=pictures, joined=joined
        )
        return replace(
            request,
            keys=keys,
            joined=joined,
            coordinates=encoded.coordinates,
            pictures=pictures,
            adapter=adapter,
        )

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
            wants_logprobs=params.logprobs is not None,
        )

    def _grammar(self, params: SamplingParams, options: Options) -> Grammar | None:
        shape = params.structured_outputs
        rules = rules_for(shape, options.plan, options.shape_field, self._json_style)
        if rules and not self._eos_tokens:
            problem = f"{rules.field} needs a model that has an end-of-sequence token"
            raise InvalidRequestError(problem, rules.field)
        return Grammar(self._grammars, rules) if rules else None

    def _format_stops(self, plan: ReplyPlan) -> set[int]:
        tokens = map(self._tokenizer.token_id, plan.format.stop_tokens)
        return {token for token in tokens if token is not None and token < self.vocab_size}

    def _text_rules(self, params: SamplingParams, plan: ReplyPlan, has_grammar: bool) -> TextRules:
        tokenizer = self._tokenizer
        skipped = self._hidden if has_grammar or plan.has_marks else tokenizer.special_ids
        is_call = plan.calls and plan.calls.is_required  # cut short, it would not fit its schema
        return TextRules(
            tokenizer,
            () if is_call else params.stop or (),
            skipped if params.skip_special_tokens else frozenset(),
            params.include_stop_str_in_output,
            # Under a grammar, a leading space is one that the grammar asked for.
            tokenizer.drops_first_space and plan.is_new_turn and not has_grammar,
        )

    def _budget(self, plan: ReplyPlan) -> list[Constraint]:
        reasoning, budget = plan.format.reasoning, plan.thinking_budget
        if reasoning is None or budget is None:
            return []
        return [
            ThinkingBudget(self._tokenizer, reasoning.region, plan.start == "reasoning", budget)
        ]

    def _constraints(self, params: SamplingParams, stop_tokens: frozenset[int]) -> list[Constraint]:
        """Those that hold no state, which every choice can share."""
        constraints = list(self._bans)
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

    def _encode(
        self, given: object, params: SamplingParams, options: Options
    ) -> tuple[str | None, Encoded]:
        keep = self._kept_tokens(params)
        if isinstance(given, Encoded):
            if keep is not None and len(given.ids) > keep:
                problem = "a prompt with images cannot be truncated"
                raise InvalidRequestError(problem, "truncate_prompt_tokens")
            return None, given
        side = params.truncation_side or self._tokenizer.config.get("truncation_side", "left")
        text = given if isinstance(given, str) else None
        if text is not None:
            given, is_whole = self.encode_enough(checks.text(options.field, text), side, options)
            if not is_whole and keep is None:
                raise self.too_long(f"the prompt has {len(text)} characters", options.field)
        ids = checks.items(options.field, given)
        if keep is not None and len(ids) > keep:
            text, ids = None, ids[-keep:] if side == "left" else ids[:keep]
        if not ids:
            problem = f"{options.field} is empty: it must give at least one token"
            raise InvalidRequestError(problem, options.field)
        return text, Encoded(ids)

    def encode_enough(self, text: str, side: str, options: Options) -> tuple[list[int], bool]:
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
            raise self.too_long(f"max_tokens is {wanted}", "max_tokens")
        if prompt_length + min(wanted, 1) > self.max_length:
            raise self.too_long(f"the prompt has {prompt_length} tokens", field)
        return min(wanted, self.max_length - prompt_length)

    def too_long(self, cause: str, field: str) -> ContextLengthError:
        # Clients match on both "maximum context length is N tokens" and the code.
        return ContextLengthError(
            f"This model's maximum context length is {self.max_length} tokens, for the prompt "
            f"and the reply together, but {cause} (context_length_exceeded)",
            field,
        )


def _bans(bans: Bans, vocab_size: int) -> list[Constraint]:
    words = [word for word in bans.words if word and max(word) < vocab_size]
    first = [token for token in bans.first_tokens if token < vocab_size]
    return [*([BadWords(words)] if words else []), *([MinTokens(1, first)] if first else [])]


def _salt(salt: str | None) -> bytes:
    if salt is None:
        return b""
    if not 0 < len(checks.text("cache_salt", salt)) <= limits.MAX_PHRASE_CHARS:
        raise checks.refuse("cache_salt", f"1 to {limits.MAX_PHRASE_CHARS} characters long", salt)
    return salt.encode()


def check_total(tokens: int, prompt_top: int | None, field: str) -> None:
    if tokens > limits.MAX_PROMPT_TOKENS:
        problem = f"the prompts times n hold more than {limits.MAX_PROMPT_TOKENS} tokens"
        raise InvalidRequestError(problem, field)
    if prompt_top is not None and tokens * (prompt_top + 1) > limits.MAX_PROMPT_LOGPROBS:
        problem = f"the request asks for more than {limits.MAX_PROMPT_LOGPROBS} prompt logprobs"
        raise InvalidRequestError(problem, "prompt_logprobs")
