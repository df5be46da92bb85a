import functools

import pytest

from tests.support.families import make_family


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """make_family, with each one made only once."""
    return functools.cache(lambda name: make_family(name, tmp_path_factory.mktemp(name)))
