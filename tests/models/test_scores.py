import pytest

from tests.support.families import FAMILIES
from tests.support.offline import Offline
from tests.support.tiny import largest_gap, token_ids

IDS = token_ids(300)


@pytest.mark.parametrize("name", FAMILIES)
def test_scores_match_the_reference(family, name):
    folder, reference = family(name)
    assert largest_gap(Offline(folder, "float32").scores(IDS), reference(IDS)) < 3e-4


def test_dtype_sets_the_caches_precision_and_size(family):
    folder, reference = family("llama")
    runs = [Offline(folder, dtype) for dtype in ("float32", "float16", "bfloat16")]
    exact, half, brain = (largest_gap(run.scores(IDS), reference(IDS)) for run in runs)
    assert exact < half < brain < 0.1
    assert [run.device.cache_bytes_per_token for run in runs] == [384, 192, 192]
