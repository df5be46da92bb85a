import weakref

from stanchion.core.constraints import BadWords
from tests.support.garbage import uncollected


def test_bad_words_are_freed_with_their_request():
    with uncollected():
        words = BadWords([[1, 2], [3]])
        assert [words.allowed(text) for text in ([1], [2])] == [~0b1100, ~0b1000]
        kept = weakref.ref(words)
        del words
        assert kept() is None
