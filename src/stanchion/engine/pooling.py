"""Admission for a model that gives vectors. A job asks for no token, and ends with its prompt."""

from collections.abc import Sequence

from stanchion.engine.admission import Admission, Encoded, Job, Options, check_total
from stanchion.engine.inputs import Inputs
from stanchion.engine.model import ModelText
from stanchion.models.pooling import PoolingModel
from stanchion.text.detokenizer import TextRules
from stanchion.text.formats.plan import PLAIN
from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError
from stanchion.types.pooling import SERVED_BY, PoolingParams, Task
from stanchion.types.request import Request
from stanchion.types.sampling import SamplingParams
from stanchion.types.step import GREEDY

FLOAT32_BYTES = 4
NO_SAMPLING = SamplingParams(detokenize=False)
BARE = Options(add_special_tokens=False)


class PoolingAdmission:
    def __init__(self, admission: Admission, model: PoolingModel, text: ModelText) -> None:
        self.model, self._admission = model, admission
        self._inputs = Inputs(model, text.tokenizer, text.template, admission.max_length)
        self._no_text = TextRules(text.tokenizer, (), frozenset(), False, False)

    def expect(self, task: Task) -> None:
        if task != (own := self.model.pooler.task):
            raise InvalidRequestError(f"this model does not {task}; use {SERVED_BY[own]}", "model")

    def admit(self, inputs: Sequence[object], params: PoolingParams, options: Options) -> list[Job]:
        """Each input is a string, token ids or a Pair. Raises InvalidRequestError."""
        gate, field, size = self._admission, options.field, FLOAT32_BYTES * self.model.width
        salt, priority = gate.salt(options), checks.integer("priority", options.priority)
        prompts = self._inputs.prompts(
            inputs,
            params,
            field,
            options.add_special_tokens,
            lambda text, side: gate.encode_enough(text, side, BARE)[0],
        )
        jobs, total = [], 0
        for prompt, joined, coordinates in prompts:
            total += len(prompt)
            check_total(total, None, field)
            request = Request(prompt, GREEDY, 0, salt=salt, priority=priority)
            encoded = Encoded(prompt, joined, coordinates)
            request = gate.keyed(request, prompt, encoded, options.adapter)
            job = Job(None, prompt, NO_SAMPLING, request, list, PLAIN, self._no_text, None, size)
            jobs.append(job)
        return jobs
