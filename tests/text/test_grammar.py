import random

import pytest

from stanchion import StructuredOutputsParams
from stanchion.text.grammar import FollowsGrammar, Grammar, GrammarCompiler
from stanchion.text.layout import PLAIN
from stanchion.text.reasoning import ThinkingBudget
from stanchion.text.rules import rules_for
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.request import ANY_TOKEN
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
    ],
    ids=["json", "regex", "without rollback"],
)
def test_a_mask_depends_only_on_the_tokens_before_it(tiny, shape):
    grammar, chance = compiled(Tokenizer(tiny), **shape), random.Random(0)
    wanderer, tokens = FollowsGrammar(grammar, 1 << EOS, False), []
    for _ in range(400):
        allowed = wanderer.allowed(tokens)
        assert allowed == FollowsGrammar(grammar, 1 << EOS, False).allowed(tokens)
        tokens = [*tokens, chance.choice(members(allowed))]
        if tokens[-1] == EOS or chance.random() < 0.15:
            tokens = tokens[: -chance.randint(1, 4)]


@pytest.mark.parametrize(
    "text", ["The ferry", " e\u0301 </s> \x7f😀", "island " * 100, ""], ids=len
)
def test_forced_text_is_spelled_exactly_by_a_tokenizer_that_adds_spaces(sentencepiece_folder, text):
    tokenizer = Tokenizer(sentencepiece_folder)
    constraint, tokens = FollowsGrammar(compiled(tokenizer, choice=[text]), 1 << EOS, False), []
    while (allowed := members(constraint.allowed(tokens))) != [EOS]:
        tokens = [*tokens, allowed[-1]]
    assert tokenizer.spell(tokens) == text.encode()


def test_a_draft_that_meets_a_dead_end_does_no_harm(tiny):
    tokenizer = Tokenizer(tiny)
    constraint = FollowsGrammar(compiled(tokenizer, grammar=DEAD_END), 1 << EOS, False)
    assert constraint.allowed(tokenizer.encode("y"))
    assert not constraint.allowed(tokenizer.encode("ya"))
    assert members(constraint.allowed(tokenizer.encode("x"))) == [EOS]


def test_a_thinking_budget_waits_for_a_whole_character(tiny):
    tokenizer = Tokenizer(tiny)
    budget, script, tokens = ThinkingBudget(tokenizer, 2), tokenizer.encode("x😀yz"), []
    while script:
        allowed = budget.allowed(tokens)
        tokens.append(script.pop(0) if allowed == ANY_TOKEN else members(allowed)[0])
    assert tokenizer.decode(tokens) == "x😀</think>yz"
