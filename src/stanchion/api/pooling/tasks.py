"""The jobs that a pooling request needs, and its results from their vectors. `LLM` uses it too."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from stanchion.engine import vectors
from stanchion.engine.admission import Options, check_total
from stanchion.engine.pooling import PoolingAdmission
from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError
from stanchion.types.pooling import Pair, PoolingParams


class Vectors:
    """An embedding, or the classes' probabilities, for each input."""

    def __init__(
        self,
        admission: PoolingAdmission,
        inputs: Sequence[object],
        params: PoolingParams,
        options: Options,
    ) -> None:
        self.model = admission.model
        self._params = vectors.settled(self.model, params)
        self.jobs = admission.admit(inputs, self._params, options)

    def results(self, emitted: Iterable[bytes]) -> Iterator["array[float]"]:
        return (vectors.finish(self.model, self._params, each) for each in emitted)


class Scores:
    """A cross-encoder reads each pair. An embedder reads each text, and a score is a cosine.

    One query meets every document, or else each meets its own. Errors name the documents by
    the field in `options`.
    """

    def __init__(
        self,
        admission: PoolingAdmission,
        queries: Sequence[object],
        documents: Sequence[object],
        params: PoolingParams,
        options: Options,
        query_field: str = "queries",
    ) -> None:
        model, field = admission.model, options.field
        if len(queries) not in (1, len(documents)):
            problem = f"{len(documents)} documents need one query or as many, not {len(queries)}"
            raise InvalidRequestError(problem, field)
        self._reads_pairs = model.pooler.task == "classify"
        if self._reads_pairs and model.width != 1:
            problem = f"a score needs one label, and this model has {model.width}; use /classify"
            raise InvalidRequestError(problem, "model")
        own_queries = [index % len(queries) for index in range(len(documents))]
        if self._reads_pairs:
            firsts, seconds = checked_texts(query_field, queries), checked_texts(field, documents)
            pairs = [Pair(firsts[query], seconds[i]) for i, query in enumerate(own_queries)]
            both = f"the pair of {query_field} and {field}"
            try:
                self._vectors = Vectors(admission, pairs, params, replace(options, field=both))
            except InvalidRequestError as error:
                error.param = field if error.param == both else error.param
                raise
            self.jobs = self._vectors.jobs
            self.sources = [[index] for index in range(len(documents))]  # each score's jobs
        else:
            asked = Vectors(admission, queries, params, replace(options, field=query_field))
            self._vectors = Vectors(admission, documents, params, options)
            self.jobs = self._vectors.jobs + asked.jobs
            check_total(sum(len(job.prompt) for job in self.jobs), None, field)
            self.sources = [[len(documents) + query, i] for i, query in enumerate(own_queries)]

    def results(self, emitted: Sequence[bytes]) -> Iterator[float]:
        return (self.score([emitted[index] for index in source]) for source in self.sources)

    def score(self, emitted: Sequence[bytes]) -> float:
        """From the vectors of one of the `sources`."""
        own = self._vectors.results(emitted)
        return next(own)[0] if self._reads_pairs else vectors.cosine(*own)


def checked_texts(field: str, given: Sequence[object]) -> list[str]:
    return [checks.text(checks.item_name(field, i, len(given)), x) for i, x in enumerate(given)]
