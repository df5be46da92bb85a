import functools

import pytest

from tests.support.vision import make_vision_checkpoint


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    """The folder of each small vision model, made only once."""
    return functools.cache(lambda name: make_vision_checkpoint(name, tmp_path_factory.mktemp(name)))
