"""A draft head on tensors reads the target's states, and feeds its own back."""

from stanchion.checkpoint.identity import identify
from stanchion.engine.plan import LaunchPlan
from stanchion.types.config import EngineConfig
from stanchion.types.request import Request
from stanchion.types.step import GREEDY
from tests.backends.device.support import OnTensors, on_both
from tests.drafts.reference import WIDTH, MtpHead
from tests.drafts.test_guesses import record_guesses
from tests.support.offline import Offline
from tests.support.tiny import VOCAB_SIZE, token_ids


@on_both
def test_a_head_guesses_what_the_reference_does(tmp_path, backend):
    reference = MtpHead("glm4-moe", tmp_path)
    folder, request = reference.folder, Request(token_ids(3), GREEDY, max_tokens=6)
    asked = {"method": "mtp", "num_speculative_tokens": 2}
    config = EngineConfig(model=str(folder), speculative_config=asked)
    draft = LaunchPlan(config).draft.identify(identify(folder))
    (alone,) = Offline(folder, "float32", threads=1).run([request])
    truth = request.prompt + [drawn.token for drawn in alone]
    engine = OnTensors(folder, backend, {"draft": draft}, speculation=config.speculation)
    assert engine.device.shared_bytes == 2 * VOCAB_SIZE * WIDTH * 4  # both of the target's tables
    seen = record_guesses(engine, truth)
    (got,) = engine.run([request])
    assert request.prompt + [drawn.token for drawn in got] == truth
    assert engine.stats.accepted_tokens and max(map(len, seen.values())) == 2
    assert seen == {n: reference.guesses(truth[:n], len(own)) for n, own in seen.items()}
