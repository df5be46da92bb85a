"""Compiles grammars for a tokenizer, through llguidance."""

import json
import math
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from stanchion.text.grammar import trial
from stanchion.text.grammar.rules import Rules
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 64
CATCH_UP_SECONDS = 0.05  # for the event loop, which needs several turns to answer a request
FORCED_CHARS = 256  # a step needs only the first token, however long the text


class Vocabulary:
    """The tokenizer as llguidance reads it. Tokens have the bytes that replies show."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos: int, hidden: frozenset[int]) -> None:
        import llguidance

        self._tokenizer = tokenizer
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.eos_token_id = eos
        self.special_token_ids = [token for token in hidden if token < size]
        self._hidden = hidden
        # In two calls, since each holds the GIL.
        plain = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), slices=[])
        time.sleep(CATCH_UP_SECONDS)
        self.compiled = plain.with_slices(plain.general_slices())

    def __call__(self, text: str) -> list[int]:
        """Tokens for the start of a text that a grammar forces. They must spell it exactly."""
        text = text[:FORCED_CHARS]
        tokens = self._tokenizer.encode_fragment(text)
        is_shown = self._hidden.isdisjoint(tokens) and max(tokens, default=0) < len(self.tokens)
        if is_shown and self._tokenizer.spell(tokens) == text.encode():
            return tokens
        return self.compiled.greedy_tokenize(text) if hasattr(self, "compiled") else []


class Tried(NamedTuple):
    """A grammar that has proved safe to compile here."""

    source: str
    seconds: float  # that compiling it took


class GrammarCompiler:
    """Any thread may call it. Nothing is imported or built until the first grammar.

    It keeps no matcher. Copies of one share a lexer, and with it a lock, the bounds on its work
    and its first error, so one request could slow or end every other that has the same grammar.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos: int, hidden: frozenset[int]) -> None:
        self._build_vocabulary = partial(Vocabulary, tokenizer, size, eos, hidden)
        self._vocabulary: LLTokenizer | None = None
        self._cache: OrderedDict[Rules, Tried | str] = OrderedDict()  # or why it was refused
        self._building, self._caching = threading.Lock(), threading.Lock()

    def tried(self, rules: Rules) -> Tried | None:
        """Raises InvalidRequestError for a grammar that was refused before."""
        with self._caching:
            if (known := self._cache.get(rules)) is not None:
                self._cache.move_to_end(rules)
        if isinstance(known, str):
            raise InvalidRequestError(known, rules.field)
        return known

    def compile(self, rules: Rules, tried: Tried | None = None) -> "LLMatcher":
        """A new matcher at its start."""
        tried = tried or self.tried(rules)
        try:
            return self._compile(rules, tried.source if tried else _pass_trial(rules))
        except InvalidRequestError as error:
            self._keep(rules, str(error))
            raise

    def _keep(self, rules: Rules, outcome: Tried | str) -> None:
        with self._caching:
            self._cache[rules] = outcome
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)

    def _compile(self, rules: Rules, source: str) -> "LLMatcher":
        import llguidance

        with self._building:
            self._vocabulary = self._vocabulary or self._build_vocabulary().compiled
        bounds, start = llguidance.LLParserLimits(**trial.BOUNDS), time.thread_time()
        matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=bounds)
        matcher.compute_bitmask()  # the dearest mask, and the one that shows an empty language
        if matcher.is_error():
            raise _refusal(rules, "is not valid", matcher.get_error())
        self._keep(rules, Tried(source, time.thread_time() - start))
        return matcher


class Grammar:
    """One request's grammar. Compiling is apart from admission, as it may take seconds."""

    def __init__(self, compiler: GrammarCompiler, rules: Rules) -> None:
        self.rules, self._compiler = rules, compiler
        self.dead_end: InvalidRequestError | None = None  # why it last allowed no token
        self._tried = compiler.tried(rules)
        self._start: LLMatcher | None = None  # to be copied and never advanced

    @property
    def compile_seconds(self) -> float:
        """As it last took. There is no telling for a new one."""
        return self._tried.seconds if self._tried else math.inf

    def compile(self) -> None:
        """Raises InvalidRequestError."""
        self._start = self._start or self._compiler.compile(self.rules, self._tried)

    def check(self) -> None:
        """Raises what `compile` would, and holds no matcher."""
        if self._tried is None:
            self._compiler.compile(self.rules)
            self._tried = self._compiler.tried(self.rules)  # the cache may drop it before it runs

    def release(self) -> None:
        """Once its choices have ended."""
        self._start = None

    def new_matcher(self) -> "LLMatcher":
        assert self._start is not None
        return self._start.deep_copy()

    def note_dead_end(self, cause: str) -> None:
        self.dead_end = _refusal(self.rules, "could not be followed", cause)


def _pass_trial(rules: Rules) -> str:
    """The grammar's whole source, once it has proved safe to compile here."""
    result = subprocess.run(
        [sys.executable, "-P", "-m", trial.__name__],
        input=json.dumps([rules.lark, rules.answer_format, rules.answer]),
        capture_output=True,
        text=True,
        start_new_session=True,  # Ctrl-C starts a drain, which must not fail this request
    )
    if result.returncode == trial.REFUSED:
        raise _refusal(rules, "is not valid", json.loads(result.stdout))
    if result.returncode < 0:
        raise _refusal(rules, "is too complex", "compiling it ran out of time, memory or stack")
    if result.returncode:
        raise RuntimeError(f"a grammar's trial did not run: {result.stderr}")
    return result.stdout


def _refusal(rules: Rules, problem: str, cause: str) -> InvalidRequestError:
    cause = cause.replace("NoExtensionBias", "no token of this model can go on with it")
    cause = " ".join(cause.replace("<non-verbose/>", "").split())[:500]
    return InvalidRequestError(f"the grammar of {rules.field} {problem}: {cause}", rules.field)
