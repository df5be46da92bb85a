import pytest

from tests.support.families import FAMILIES, QUANTISED
from tests.support.offline import Offline
from tests.support.tiny import largest_gap, reference_scores, token_ids

IDS = token_ids(530)


@pytest.mark.parametrize("name", [*FAMILIES, *QUANTISED])
def test_scores_match_the_reference(family, name):
    folder, reference = family(name)
    assert largest_gap(Offline(folder, "float32").scores(IDS), reference(IDS)) < 3e-4


def test_dtype_sets_the_caches_precision_and_size(family):
    folder, reference = family("llama")
    dtypes = "float32", "float16", "bfloat16"
    runs = [Offline(folder, dtype, product_dtype="float32") for dtype in dtypes]
    exact, half, brain = (largest_gap(run.scores(IDS), reference(IDS)) for run in runs)
    assert exact < half < brain < 0.1
    assert [run.device.cache_groups[0].page_bytes // 16 for run in runs] == [384, 192, 192]


def test_int16_products_are_nearer_than_a_bfloat16_cache_alone(family):
    folder, reference = family("llama")
    runs = Offline(folder), Offline(folder, "bfloat16", product_dtype="float32")
    rounded, brain = (largest_gap(run.scores(IDS), reference(IDS)) for run in runs)
    assert 1e-4 < rounded < brain / 2
    assert runs[0].device.cache_groups[0].page_bytes == 16 * 208


def test_latent_attention_caches_only_the_latent(family):
    layers, latent, rotated = 2, 40, 8
    device = Offline(family("deepseek-v3")[0]).device
    assert device.cache_groups[0].page_bytes == 16 * layers * (latent + rotated) * 2


def test_dual_chunks_differ_from_plain_attention_only_past_the_chunk_size(family):
    folder, _ = family("dual-chunk")
    ours, plain = Offline(folder, "float32").scores(IDS), reference_scores(folder, IDS)
    assert largest_gap(ours[:51], plain[:51]) < 3e-4 < 0.01 < largest_gap(ours[51:60], plain[51:60])
