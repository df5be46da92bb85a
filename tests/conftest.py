import functools
import os

# Triton reads this when it is first imported, which PyTorch or transformers may do in any test.
os.environ.setdefault("TRITON_INTERPRET", "1")

import pytest
from hypothesis import settings

from tests.support.server import serve
from tests.support.tiny import REAL_MODEL, make_checkpoint

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama. Copy it before changing it."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """make_family, with each one made only once."""
    from tests.support.families import make_family

    return functools.cache(lambda name: make_family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def server(tiny):
    with serve(tiny, "--served-model-name", "tiny", "alias", "--threads", 1) as running:
        yield running


@pytest.fixture(scope="session")
def real_server():
    with serve(REAL_MODEL) as running:
        yield running
