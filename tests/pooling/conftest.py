import pytest

from tests.support.pooling import make_backbone, make_embedder

CLASSIFIER = "AutoModelForSequenceClassification"


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """Copy it before changing it."""
    return make_embedder(tmp_path_factory.mktemp("embedder"), "bert", "mean", dense=[(40, {})])


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return make_backbone(tmp_path_factory.mktemp("reranker"), "bert", CLASSIFIER, num_labels=1)
