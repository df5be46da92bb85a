"""A draft head on tensors reads the target's states, and feeds its own back."""

import torch

from stanchion.checkpoint.identity import identify
from stanchion.engine.plan import LaunchPlan
from stanchion.types.config import EngineConfig
from stanchion.types.request import Request
from stanchion.types.step import GREEDY
from tests.backends.device.support import OnTensors, on_both
from tests.drafts.reference import WIDTH, EagleHead, MtpHead
from tests.drafts.test_guesses import check_confidence, record_guesses
from tests.support.offline import Offline
from tests.support.tiny import VOCAB_SIZE, make_checkpoint, token_ids


def with_head(folder, backend, **asked):
    asked["num_speculative_tokens"] = 2
    config = EngineConfig(model=str(folder), speculative_config=asked)
    draft = LaunchPlan(config).draft.identify(identify(folder))
    return OnTensors(folder, backend, {"draft": draft}, speculation=config.speculation)


@on_both
def test_a_head_guesses_what_the_reference_does(tmp_path, backend):
    reference = MtpHead("glm4-moe", tmp_path)
    folder, request = reference.folder, Request(token_ids(3), GREEDY, max_tokens=6)
    (alone,) = Offline(folder, "float32", threads=1).run([request])
    truth = request.prompt + [drawn.token for drawn in alone]
    engine = with_head(folder, backend, method="mtp")
    assert engine.device.shared_bytes == 2 * VOCAB_SIZE * WIDTH * 4  # both of the target's tables
    seen = record_guesses(engine, truth)
    (got,) = engine.run([request])
    assert request.prompt + [drawn.token for drawn in got] == truth
    assert engine.stats.accepted_tokens and max(map(len, seen.values())) == 2
    assert seen == {n: reference.guesses(truth[:n], len(own)) for n, own in seen.items()}


@on_both
def test_a_head_with_a_small_vocabulary_is_as_sure_as_the_reference(tmp_path, backend):
    target = make_checkpoint(tmp_path / "target", num_hidden_layers=4, dtype=torch.float32)
    reference = EagleHead(target, tmp_path, is_speculator=True)
    check_confidence(with_head(target, backend, model=str(tmp_path)), reference)
