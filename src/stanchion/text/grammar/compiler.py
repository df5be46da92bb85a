"""Compiles grammars for a tokenizer, through llguidance."""

import json
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from functools import partial
from typing import TYPE_CHECKING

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


class GrammarCompiler:
    """Any thread may call it. Nothing is imported or built until the first grammar."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos: int, hidden: frozenset[int]) -> None:
        self._build_vocabulary = partial(Vocabulary, tokenizer, size, eos, hidden)
        self._vocabulary: LLTokenizer | None = None
        self._cache: OrderedDict[Rules, LLMatcher | str] = OrderedDict()  # or why it was refused
        self._building, self._caching = threading.Lock(), threading.Lock()

    def cached(self, rules: Rules) -> "LLMatcher | None":
        """Raises InvalidRequestError for a grammar that was refused before."""
        with self._caching:
            if (known := self._cache.get(rules)) is not None:
                self._cache.move_to_end(rules)
        if isinstance(known, str):
            raise InvalidRequestError(known, rules.field)
        return known

    def compile(self, rules: Rules) -> "LLMatcher":
        """A matcher at its start, to be copied and never advanced."""
        if matcher := self.cached(rules):
            return matcher
        try:
            matcher = self._compile(rules)
        except InvalidRequestError as error:
            self._keep(rules, str(error))
            raise
        self._keep(rules, matcher)
        return matcher

    def _keep(self, rules: Rules, outcome: "LLMatcher | str") -> None:
        with self._caching:
            self._cache[rules] = outcome
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)

    def _compile(self, rules: Rules) -> "LLMatcher":
        import llguidance

        source = _pass_trial(rules)
        with self._building:
            self._vocabulary = self._vocabulary or self._build_vocabulary().compiled
        bounds = llguidance.LLParserLimits(**trial.BOUNDS)
        matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=bounds)
        matcher.compute_bitmask()  # the dearest mask, and the one that shows an empty language
        if matcher.is_error():
            raise _refusal(rules, "is not valid", matcher.get_error())
        return matcher


class Grammar:
    """One request's grammar. Compiling is apart from admission, as it may take seconds."""

    def __init__(self, compiler: GrammarCompiler, rules: Rules) -> None:
        self.rules, self._compiler = rules, compiler
        self.dead_end: InvalidRequestError | None = None  # why it last allowed no token
        self._start = compiler.cached(rules)

    @property
    def is_compiled(self) -> bool:
        return self._start is not None

    def compile(self) -> None:
        """Raises InvalidRequestError."""
        self._start = self._start or self._compiler.compile(self.rules)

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
