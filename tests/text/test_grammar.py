import random
import subprocess
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stanchion import StructuredOutputsParams
from stanchion.core.constraints import BadWords
from stanchion.text.formats.budget import ThinkingBudget
from stanchion.text.formats.plan import PLAIN
from stanchion.text.formats.table import GEMMA4_THOUGHT, THINK
from stanchion.text.grammar import trial
from stanchion.text.grammar.compiler import Grammar, GrammarCompiler
from stanchion.text.grammar.masks import FollowsGrammar, MaskThreads
from stanchion.text.grammar.rules import rules_for
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.errors import InvalidRequestError
from stanchion.types.request import ANY_TOKEN, Request
from stanchion.types.step import GREEDY
from tests.support.agents import DEAD_END
from tests.support.tiny import EOS


def compiled(tokenizer, **shape):
    compiler = GrammarCompiler(tokenizer, tokenizer.size, EOS, tokenizer.special_ids)
    grammar = Grammar(compiler, rules_for(StructuredOutputsParams(**shape), PLAIN, "shape"))
    grammar.compile()
    return grammar


def members(bits):
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


@pytest.mark.parametrize(
    "shape",
    [
        {"json_object": True},
        {"regex": "(the|an?)( [a-z]{1,3}){0,4}"},
        {"grammar": 'start: word word\nword[stop=","]: /[a-c]*/'},
        {"grammar": 'start: ("A: " x)+\nx[max_tokens=4]: %json {"type": "object"}'},
        {"grammar": 'start: (/[a-c]/ "," <[100]> /[0-9]/)+'},
    ],
    ids=["json", "regex", "without rollback", "a nested limit", "a forced id"],
)
def test_a_mask_depends_only_on_the_tokens_before_it(tiny, shape):
    grammar, chance = compiled(Tokenizer(tiny), **shape), random.Random(0)
    wanderer, tokens = FollowsGrammar(grammar, 1 << EOS, False), []
    for _ in range(400):
        allowed = wanderer.allowed(tokens)
        solo = FollowsGrammar(grammar, 1 << EOS, False)
        assert allowed == [solo.allowed(tokens[:n]) for n in range(len(tokens) + 1)][-1]
        tokens = [*tokens, chance.choice(members(allowed))]
        if tokens[-1] == EOS or chance.random() < 0.15:
            tokens = tokens[: -chance.randint(1, 4)]


@pytest.mark.parametrize(
    "shape, known, rejected, sampled",
    [
        ({"json_object": True}, ['{"', "a", '":'], [' ["'], [' {"']),
        ({"grammar": 'start: "a" W "1" | "b" W "2"\nW: /[x-z]+/'}, [], ["b", "xx"], ["ay"]),
        (
            {"grammar": 'start: /[12]/ "t" ("a" W "1" | "o" W "2")\nW: /[m-s]+/'},
            ["1"],
            ["top"],
            ["tan"],
        ),
    ],
    ids=["a value and a key", "at the start", "after forced text"],
)
def test_a_rejected_draft_leaves_no_mask_behind(real_folder, shape, known, rejected, sampled):
    """Each needs a real vocabulary's tokens, which run from one lexeme into the next."""
    tokenizer = Tokenizer(real_folder)
    grammar = compiled(tokenizer, **shape)

    def follow(constraint, pieces):
        tokens = [token for piece in pieces for token in tokenizer.encode(piece)]
        assert len(tokens) == len(pieces)
        for length, token in enumerate(tokens):
            assert constraint.allowed(tokens[:length]) >> token & 1
        return tokens

    drafted, plain = (FollowsGrammar(grammar, 1 << EOS, False) for _ in range(2))
    stale = drafted.allowed(follow(drafted, known + rejected))
    tokens = follow(plain, known + sampled)
    assert drafted.allowed(tokens) == plain.allowed(tokens) != stale


@pytest.mark.parametrize(
    "text", ["The ferry", " e\u0301 </s> \x7f😀", "island " * 100, ""], ids=len
)
def test_forced_text_is_spelled_exactly_by_a_tokenizer_that_adds_spaces(sentencepiece_folder, text):
    tokenizer = Tokenizer(sentencepiece_folder)
    constraint, tokens = FollowsGrammar(compiled(tokenizer, choice=[text]), 1 << EOS, False), []
    while (allowed := members(constraint.allowed(tokens))) != [EOS]:
        tokens = [*tokens, allowed[-1]]
    assert tokenizer.spell(tokens) == text.encode()


def test_masks_made_on_threads_are_those_made_one_by_one(tiny):
    tokenizer, chance = Tokenizer(tiny), random.Random(0)
    # Forced text calls back into Python from those threads.
    shapes = (
        {"json_object": True},
        {"choice": ["The ferry left", "An island"]},
        {"grammar": DEAD_END},
    )
    grammars = [compiled(tokenizer, **shape) for shape in shapes * 2]
    constraints, twins = ([FollowsGrammar(g, 1 << EOS, False) for g in grammars] for _ in range(2))
    asking = [(Request([5], GREEDY, 99, constraints=(c,)), array("i", [5])) for c in constraints]
    threads, dead_ends = MaskThreads(2, tokenizer.size), 0
    for _ in range(100):
        threads.prepare(asking)
        for twin, constraint, (_, tokens) in zip(twins, constraints, asking, strict=True):
            assert constraint.prepared
            if chance.random() < 0.1:  # it is asked of another place than was prepared
                twin.allowed(tokens[1:])
                del tokens[max(1, len(tokens) - 1) :]
            allowed = constraint.allowed(tokens[1:])
            assert allowed == twin.allowed(tokens[1:])
            dead_ends += not allowed
            if choices := members(allowed & ~(1 << EOS)):
                tokens.append(chance.choice(choices))
            else:
                del tokens[1:]
    assert dead_ends


def test_a_request_that_exhausts_its_lexer_leaves_the_grammar_whole_for_others(tiny, monkeypatch):
    monkeypatch.setitem(trial.BOUNDS, "max_lexer_states", 500)
    tokenizer, chance = Tokenizer(tiny), random.Random(0)
    compiler = GrammarCompiler(tokenizer, tokenizer.size, EOS, tokenizer.special_ids)
    rules = rules_for(StructuredOutputsParams(regex="[xy]*x[xy]{20}"), PLAIN, "shape")

    def new_request():
        grammar = Grammar(compiler, rules)
        grammar.compile()
        return grammar, FollowsGrammar(grammar, 1 << EOS, False)

    (first, greedy), (_, running), tokens = new_request(), new_request(), []
    while allowed := greedy.allowed(tokens):
        tokens.append(chance.choice(members(allowed & ~(1 << EOS))))
    assert "could not be followed" in str(first.dead_end)
    monkeypatch.delattr(subprocess, "run")  # its trial is not repeated
    for constraint in running, new_request()[1]:
        assert constraint.allowed(tokenizer.encode("x" * 30))


def test_a_checked_grammar_is_not_tried_again_once_it_has_left_the_cache(tiny, monkeypatch):
    monkeypatch.setattr("stanchion.text.grammar.compiler.CACHED_GRAMMARS", 1)
    tokenizer = Tokenizer(tiny)
    compiler = GrammarCompiler(tokenizer, tokenizer.size, EOS, tokenizer.special_ids)
    first, second = (
        Grammar(compiler, rules_for(StructuredOutputsParams(regex=regex), PLAIN, "shape"))
        for regex in "xy"
    )
    first.check()
    second.check()
    assert compiler.tried(first.rules) is None
    monkeypatch.delattr(subprocess, "run")
    first.compile()
    assert members(FollowsGrammar(first, 1 << EOS, False).allowed([])) == tokenizer.encode("x")


def test_a_draft_that_meets_a_dead_end_does_no_harm(tiny):
    tokenizer = Tokenizer(tiny)
    constraint = FollowsGrammar(compiled(tokenizer, grammar=DEAD_END), 1 << EOS, False)
    assert constraint.allowed(tokenizer.encode("y"))
    assert not constraint.allowed(tokenizer.encode("ya"))
    assert members(constraint.allowed(tokenizer.encode("x"))) == [EOS]


def test_a_thinking_budget_waits_for_a_whole_character(tiny):
    tokenizer = Tokenizer(tiny)
    budget, script, tokens = (
        ThinkingBudget(tokenizer, THINK.reasoning.region, True, 2),
        tokenizer.encode("x😀yz"),
        [],
    )
    while script:
        allowed = budget.allowed(tokens)
        tokens.append(script.pop(0) if allowed == ANY_TOKEN else members(allowed)[0])
    assert tokenizer.decode(tokens) == "x😀</think>yz"


@pytest.mark.parametrize(
    "text, forces", [("<think>abc", True), ("abcdefghij", False), ("<think></think>abc", False)]
)
def test_a_thinking_budget_binds_only_reasoning_that_is_open(tokenizer, text, forces):
    budget = ThinkingBudget(tokenizer, THINK.reasoning.region, False, 2)
    assert budget.allowed(tokenizer.encode("<think>a</think>")) == ANY_TOKEN  # a rejected draft
    wanted = 1 << tokenizer.token_id("<") if forces else ANY_TOKEN
    assert budget.allowed(tokenizer.encode(text)) == wanted


def test_a_thinking_budget_lets_the_opener_end_as_a_grammar_has_it(tokenizer):
    budget = ThinkingBudget(tokenizer, GEMMA4_THOUGHT.region, False, 0)
    assert budget.allowed(tokenizer.encode("<|channel>thought")) == ANY_TOKEN
    for text in "<|channel>thought\n", "<|channel>thoughts":
        assert budget.allowed(tokenizer.encode(text)) == 1 << tokenizer.token_id("<")


WORDS = st.lists(st.integers(0, 2), min_size=1, max_size=4)


@given(st.lists(WORDS, max_size=8), st.lists(st.integers(0, 2), max_size=6))
def test_bad_words_ban_exactly_the_tokens_that_would_complete_one(words, generated):
    banned = {t for t in range(3) for word in words if [*generated, t][-len(word) :] == word}
    assert members(~BadWords(words).allowed(generated)) == sorted(banned)


class Watched(list):
    """Counts the tokens that are read from it."""

    read = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.read += len(found) if isinstance(index, slice) else 1
        return found

    def __iter__(self):
        return iter(self[:])


def test_no_constraint_reads_a_long_reply_again_at_each_step(tokenizer):
    token = tokenizer.token_id("a")
    for constraint in (
        FollowsGrammar(compiled(tokenizer, regex="[ab]*"), 1 << EOS, False),
        ThinkingBudget(tokenizer, THINK.reasoning.region, True, 5000),
        BadWords([[token] * 9 + [3]]),
    ):
        constraint.allowed([token] * 5000)
        constraint.allowed(generated := Watched([token] * 5001))
        assert 0 < generated.read < 300


def test_a_refused_grammar_is_tried_only_once(tokenizer, monkeypatch):
    compiler = GrammarCompiler(tokenizer, tokenizer.size, EOS, tokenizer.special_ids)
    rules = rules_for(StructuredOutputsParams(regex="[a-"), PLAIN, "shape")
    with pytest.raises(InvalidRequestError) as first:
        compiler.compile(rules)
    monkeypatch.delattr("subprocess.run")
    with pytest.raises(InvalidRequestError) as again:
        Grammar(compiler, rules)
    assert (str(again.value), again.value.param) == (str(first.value), "shape")
