import functools

import pytest
import torch

from stanchion.checkpoint.identity import identify
from stanchion.engine.plan import LaunchPlan
from stanchion.types.config import EngineConfig
from tests.drafts.reference import EagleHead, MtpHead
from tests.support.offline import Offline
from tests.support.tiny import make_checkpoint


@pytest.fixture(scope="session")
def head(tmp_path_factory):
    """By name: the reference, the target's folder, and the speculative config."""

    @functools.cache
    def deep():
        return make_checkpoint(
            tmp_path_factory.mktemp("deep"), num_hidden_layers=7, dtype=torch.float32
        )

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        if name in ("eagle3", "speculator"):
            return EagleHead(deep(), folder, name == "speculator"), deep(), {"model": str(folder)}
        reference = MtpHead(name, folder)
        return reference, reference.folder, {"method": "mtp"}

    return make


@pytest.fixture(scope="session")
def drafting():
    """Makes an Offline from a speculative config."""

    def make(folder, speculative_config, **settings):
        grid = settings.get("grid")
        config = EngineConfig(
            model=str(folder),
            speculative_config={"num_speculative_tokens": 3} | speculative_config,
            tensor_parallel_size=grid.tensor_size if grid else 1,
        )
        draft = LaunchPlan(config).draft.identify(identify(folder))
        return Offline(folder, threads=1, draft=draft, speculation=config.speculation, **settings)

    return make
