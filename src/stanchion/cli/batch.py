"""`stanchion run-batch`: answers a file in OpenAI's batch format with the server's routes."""

import itertools
import logging
import re
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from os.path import expanduser
from pathlib import Path

import uvloop

from stanchion.checkpoint.identity import digest
from stanchion.cli.batch_input import Line, checked, read_lines
from stanchion.cli.batch_output import Output, Row, open_output, read_rows
from stanchion.cli.batch_runner import Kept, run_lines
from stanchion.cli.flags import LOGGING
from stanchion.cli.foreign import FOREIGN_TO_BATCH
from stanchion.cli.parsing import Flag
from stanchion.cli.settings import Settings
from stanchion.cli.values import switch
from stanchion.engine.adapters import NamedAdapter
from stanchion.engine.launch import resolve
from stanchion.types.errors import StartupError
from stanchion.types.worker import Identity

log = logging.getLogger(__name__)

USAGE = "run-batch -i IN.jsonl -o OUT.jsonl --model MODEL [flags]"
FLAGS = [
    Flag("input-file", expanduser, "one request a line", ("-i",)),
    Flag("output-file", expanduser, "one result a line; an unfinished one is resumed", ("-o",)),
    Flag("overwrite", switch, "discard the results that the output holds"),
    Flag("retry-errors", switch, "answer again the lines whose results are errors"),
    *LOGGING,
]


def main(arguments: Sequence[str]) -> int:
    settings = Settings.read(USAGE, FLAGS, arguments, FOREIGN_TO_BATCH)
    if not {"input_file", "output_file"} <= settings.values.keys():
        raise StartupError(f"name both files: stanchion {USAGE}")
    settings.log_notices()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to save that is not saved
    source, target = _path(settings.values["input_file"]), _path(settings.values["output_file"])
    job = BatchJob(settings, source, target)
    with open_output(target) as output:
        if settings.values.get("overwrite"):
            job.start(output)
        elif settings.values.get("retry_errors") and any(r.is_error for r in output.earlier_rows()):
            output = job.retry(output)
        else:
            job.resume(output)
    log.info("%s has %d results, of which %d are errors", target, output.rows, output.errors)
    return 0


def _path(given: str) -> Path:
    if re.match(r"\w+://", given):
        raise StartupError("run-batch does not read or write URLs; give -i and -o local files")
    return Path(given)


def _retry_path(output: Output) -> Path:
    path = output.path.resolve()
    return path.with_name(f"{path.name}.retry")


def weights_stamp(
    identity: Identity, quantization: str | None, adapters: Mapping[str, NamedAdapter]
) -> str:
    named = sorted((name, each.adapter.digest.hex()) for name, each in adapters.items())
    return digest(identity.digest, quantization, *named)[:12]


class BatchJob:
    def __init__(self, settings: Settings, source: Path, target: Path) -> None:
        self._settings, self._source, self._target = settings, source, target
        name = f"{settings.engine.model} {settings.engine.seed}"
        lines = checked(source, read_lines(source, name))
        first = next(lines)
        self._first_key, self._lines = first.key, itertools.chain([first], lines)
        if source.is_file() and target.exists() and source.samefile(target):
            raise StartupError(f"{target} is the input; name another file with -o")
        self._total = sum(1 for _ in read_lines(source, name)) if source.is_file() else None
        plan, identity = self._resolved = resolve(settings.engine, settings.parsers)
        self._weights = weights_stamp(identity, settings.engine.quantization, plan.adapters.named)

    def start(self, output: Output) -> None:
        """From the first line. What the output holds is kept until the model has loaded."""

        def discard() -> None:
            if output.path.is_file() and self._has_unfinished_retry(output):
                _retry_path(output).unlink()  # it would bring back rows that are gone
            output.drop_rest()

        self._finish(output, self._lines, discard)

    def resume(self, output: Output) -> None:
        unchecked = 0
        for row in output.earlier_rows():
            self._check_line(row, next(self._lines, None), output.rows + 1)
            self._check_weights(row, output.rows + 1)
            unchecked += row.weights is None
            output.keep(row)
        if not output.rows:
            self.start(output)
            return
        log.info("Resuming: %s already has %d results", output.path, output.rows)
        if unchecked:
            log.info("%d of them do not name their weights, and are kept unchecked", unchecked)
        self._finish(output, self._lines, output.drop_rest)

    def retry(self, earlier: Output) -> Output:
        """The rows go to a second file, which replaces the first only when it is whole."""
        for number, row in enumerate(earlier.earlier_rows(), 1):
            if not row.is_error:
                self._check_weights(row, number)
        path = _retry_path(earlier)
        if path.exists() and not self._has_unfinished_retry(earlier):
            raise StartupError(
                f"--retry-errors writes {path}, which does not start with this job's first line; "
                "move or delete that"
            )
        with open_output(path) as output:
            items = self._to_retry(earlier)
            for row, item in zip(output.earlier_rows(), items, strict=False):
                key = item.row.key if isinstance(item, Kept) else item.key
                if row.key != key or row.weights not in (None, self._weights):
                    items = itertools.chain([item], items)
                    break
                output.keep(row)
            self._finish(output, items, output.drop_rest)
            output.replace(earlier)
        return output

    def _has_unfinished_retry(self, output: Output) -> bool:
        """Any other file may have its name, even the input or another job's results."""
        path = _retry_path(output)
        if not path.is_file() or path.samefile(self._source):
            return False
        row, earlier = next(read_rows(path), None), next(output.earlier_rows(), None)
        keys = {self._first_key, earlier.key if earlier else None} - {None}
        return row is None or row.key in keys

    def _to_retry(self, earlier: Output) -> Iterator[Line | Kept]:
        """A line whose row is an error may have been corrected since."""
        for number, row in enumerate(earlier.earlier_rows(), 1):
            line = next(self._lines, None)
            if line is not None and row.key is not None and row.is_error:
                yield line
            else:
                self._check_line(row, line, number)
                yield Kept(row, earlier.path)
        yield from self._lines

    def _check_line(self, row: Row, line: Line | None, number: int) -> None:
        if line is None or row.key != line.key:
            may_retry = line is not None and row.key is not None and row.is_error
            advice = (
                "if its request was corrected, pass --retry-errors; if not, " if may_retry else ""
            )
            if number == 1 and row.key is not None:
                advice += "spell --model as it was, down to a last slash, or "
            raise self._refusal(number, "is not from this input, model and seed", advice)

    def _check_weights(self, row: Row, number: int) -> None:
        if row.weights not in (None, self._weights):
            model = self._settings.engine.model
            raise self._refusal(number, f"is from other weights than {model} now has")

    def _refusal(self, number: int, cause: str, advice: str = "") -> StartupError:
        return StartupError(
            f"line {number} of {self._target} {cause}, so the job cannot resume; {advice}"
            "start again with --overwrite, or name another file with -o"
        )

    def _finish(
        self, output: Output, items: Iterator[Line | Kept], on_start: Callable[[], None]
    ) -> None:
        if output.rows == self._total:
            on_start()
            return
        settings, resolved, weights = self._settings, self._resolved, self._weights
        uvloop.run(run_lines(settings, resolved, weights, items, output, self._total, on_start))
