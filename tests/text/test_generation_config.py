import pytest

from stanchion import LLM, SamplingParams
from stanchion.text.generation_config import GenerationConfig
from stanchion.types.errors import StartupError
from tests.support.tiny import edit_json, make_checkpoint, token_ids


def test_each_key_is_honoured_or_named():
    config = GenerationConfig.read(
        {"eos_token_id": 2, "bad_words_ids": [[2], [3, 4]], "suppress_tokens": [5]}
        | {"stop_strings": ["x"], "temperature": 0.5, "pad_token_id": 0}
        | {"num_beams": 1, "do_sample": False, "no_repeat_ngram_size": 3, "min_length": 0}
    )
    assert config.sampling_defaults == {"stop": ["x"], "temperature": 0.5}
    assert (config.eos_tokens, config.bans.words) == ([2], [[3, 4], [5]])
    assert config.ignored == ["do_sample", "no_repeat_ngram_size"]
    with pytest.raises(StartupError, match=r"generation_config\.json: suppress_tokens"):
        GenerationConfig.read({"suppress_tokens": ["a"]})


def test_suppressed_tokens_are_never_sampled(tmp_path, caplog):
    changes = {"suppress_tokens": [7], "begin_suppress_tokens": [8], "bad_words_ids": [[8, 8]]}
    edit_json(make_checkpoint(tmp_path) / "generation_config.json", typical_p=0.5, **changes)
    params = SamplingParams(temperature=0, max_tokens=4, logit_bias={7: 100, 8: 70, 9: 40})
    with LLM(str(tmp_path), threads=1) as llm:
        (output,) = llm.generate({"prompt_token_ids": token_ids(4)}, params, use_tqdm=False)
    assert output.outputs[0].token_ids == [9, 8, 9, 8]
    assert "Ignoring typical_p in generation_config.json" in caplog.text
