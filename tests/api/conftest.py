import pytest

from tests.support import faulty, templates
from tests.support.server import NGRAM


@pytest.fixture(scope="session")
def qwen(tiny, tmp_path_factory):
    """A server that thinks and calls tools as Qwen3 does, and says what `dictate` gives it."""
    flags = ("--chat-template", templates.QWEN3, "--reasoning-parser", "qwen3", *NGRAM)
    with faulty.serve_scripted(tiny, tmp_path_factory.mktemp("qwen"), *flags) as running:
        yield running
