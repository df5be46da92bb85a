import tokenizers

from stanchion.checkpoint.hub import model_folder
from tests.support.offline import Offline
from tests.support.tiny import STORY, largest_gap, reference_scores


def test_gpt2_as_published_scores_as_transformers_does():
    folder = model_folder("openai-community/gpt2", None, None)
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(STORY * 3).ids
    scores = Offline(folder, "float32", tokens=256).scores(ids)
    assert largest_gap(scores, reference_scores(folder, ids)) < 3e-4
    assert sum(scores[-30:]) > -10  # it has learned to copy, which wrong weights would not
    # Its activations have outliers, which are the hard case for integers that share a scale.
    rounded = Offline(folder, tokens=256).scores(ids)
    assert 3e-4 < largest_gap(rounded, scores) < 0.05
