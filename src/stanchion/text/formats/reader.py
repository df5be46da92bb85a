"""Sorts a reply's text into reasoning, content and calls, as it streams."""

from collections.abc import Callable, Container, Mapping

import msgspec

from stanchion.text.formats.marks import NOT_BLANK, Cursor, Mark, Reading
from stanchion.text.formats.pieces import Piece, merged
from stanchion.text.formats.plan import Calls, ReplyPlan
from stanchion.text.formats.regions import CallFormat, Reasoning, Region
from stanchion.text.grammar.schema import Schema

_decode = msgspec.json.Decoder(float_hook=str).decode  # a number may be of any size


class CallPieces:
    """A call that a grammar enforces is passed on as it is written. Any other is held until it is
    whole, since a stream cannot take back a call that turns out to be broken.
    """

    def __init__(self, calls: Calls, fields: Mapping[str, str], emit: Callable[[Piece], None]):
        self.fields, self.is_live = fields, calls.has_grammar
        self.schema: Schema = {}
        self.held: list[Piece] = []
        self.name: str | None = None
        self.tools: Container[str] = calls.tools
        self._tools, self._emit = calls.tools, emit if self.is_live else self.held.append

    def begin(self, name: str) -> None:
        self.name, self.schema = name, self._tools[name].parameters if name in self._tools else {}
        self._emit(Piece("call", name))

    def write(self, arguments: str) -> None:
        self._emit(Piece("arguments", arguments))

    def is_sound(self) -> bool:
        """Python's own parser takes NaN and half a surrogate pair, which clients do not."""
        texts = [text for kind, text in merged(self.held) if kind == "arguments"]
        try:
            values = list(map(_decode, texts))
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return False
        return bool(self.name) and all(isinstance(value, dict) for value in values)


class ReplyReader:
    """For one choice. Streams and whole replies both come from it.

    With `is_constrained`, a grammar or a budget is waiting for the reasoning's closer. Otherwise a
    call ends the reasoning too, as models do skip the closer.
    """

    def __init__(self, plan: ReplyPlan, is_constrained: bool = False) -> None:
        self.is_thinking = plan.start == "reasoning"
        self._is_in_arguments = False  # of a live call, from its opener on
        self._plan, self._is_constrained = plan, is_constrained
        formats = plan.format.calls if plan.calls else ()
        live = formats[:1] if plan.calls and plan.calls.has_grammar else ()
        self._formats = live or formats
        self._live_leads = {mark.lead for f in live for mark in (f.first_mark, f.opener)} - {""}
        self._marked = {f.first_mark: f for f in self._formats if not f.is_bare}
        is_free = plan.is_new_turn and not is_constrained
        self._may_think = is_free or plan.start == "before reasoning" or bool(plan.format.content)
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._count = 0  # of calls
        self._in_prose = False  # since the last call or region
        self._blank: list[str] = []  # shown only if prose follows
        self._reading = self._read() if plan.has_marks else None

    @property
    def is_in_live_call(self) -> bool:
        """It is passed on as it comes, so to stop here would leave the client a broken call."""
        return self._is_in_arguments or any(lead in self._cursor.rest for lead in self._live_leads)

    def feed(self, text: str) -> list[Piece]:
        if self._reading is None:
            return [Piece("content", text)]
        self._cursor.rest += text
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return merged(pieces)

    def flush(self) -> list[Piece]:
        self._cursor.is_whole = True
        return self.feed("")

    def close(self) -> None:
        """For a text that is given up. Its reading refers to it, and would keep it in memory."""
        if self._reading:
            self._reading.close()

    def _read(self) -> Reading[None]:
        cursor, start, format_ = self._cursor, self._plan.start, self._plan.format
        if start == "reasoning" and format_.reasoning:
            yield from cursor.take(format_.reasoning.leading_opener)
            yield from self._read_reasoning(format_.reasoning)
        elif start == "content" and format_.content:
            yield from self._read_content(format_.content)
        while self._in_prose or (yield from self._find_next()):
            if self._in_prose or not (yield from self._read_leading()):
                mark = yield from cursor.until(list(self._marked), self._prose)
                if mark is None:
                    break
                self._prose((yield from self._read_calls(self._marked[mark])))
        if not self._count:
            self._content("".join(self._blank))

    def _find_next(self) -> Reading[Mark | None]:
        format_ = self._plan.format
        if not format_.drops_loose_text:
            return (yield from self._cursor.until([NOT_BLANK], self._blank.append))
        openers = [*(region.opener for region in format_.regions), *self._marked]
        return (yield from self._cursor.until(openers, len))

    def _read_leading(self) -> Reading[bool]:
        """What cannot follow prose, which may well quote its marks."""
        cursor, format_ = self._cursor, self._plan.format
        reasoning = format_.reasoning if self._may_think else None
        if reasoning and (yield from cursor.take(reasoning.region.opener)):
            self._blank.clear()
            yield from self._read_reasoning(reasoning)
            return True
        if format_.content and (yield from cursor.take(format_.content.opener)):
            self._blank.clear()
            yield from self._read_content(format_.content)
            return True
        for calls in self._formats:
            if calls.is_bare and (yield from cursor.peek(calls.first_mark)):
                self._prose((yield from self._read_calls(calls)))
                return True
        if format_.content and cursor.is_whole:  # a header that was cut is no one's text
            openers = [r.opener for r in format_.regions] + [c.opener for c in format_.calls]
            if any(opener.regex.fullmatch(cursor.rest, partial=True) for opener in openers):
                return bool(cursor.advance(len(cursor.rest)))
        return False

    def _read_reasoning(self, reasoning: Reasoning) -> Reading[None]:
        cursor, closer, count = self._cursor, reasoning.region.closer, self._count
        marks = [closer, *(() if self._is_constrained else self._marked)]
        self.is_thinking = True
        while (mark := (yield from cursor.until(marks, self._thought))) and mark is not closer:
            rest = yield from self._read_calls(self._marked[mark])
            if self._count > count:
                self._prose(rest)
                break
            self._thought(rest)
        self.is_thinking = False
        yield from cursor.take(closer)

    def _read_content(self, region: Region) -> Reading[None]:
        yield from self._cursor.until([region.closer], self._content)
        yield from self._cursor.take(region.closer)

    def _read_calls(self, format_: CallFormat) -> Reading[str]:
        """Returns the text that it passed over and that was no call."""
        cursor, section, count = self._cursor, format_.section, self._count
        cursor.record()
        if section:
            yield from cursor.take(section.opener)
            yield from cursor.skip_blank()
        while (yield from self._read_call(format_)):
            cursor.record()
            yield from cursor.skip_blank()
            if format_.separator and (yield from cursor.take(format_.separator)):
                yield from cursor.skip_blank()
            if section and (closed := (yield from cursor.take(section.closer))) and closed[0]:
                cursor.record()
                break
        passed = cursor.recorded()
        return passed if passed or self._count > count else cursor.advance(1)

    def _read_call(self, format_: CallFormat) -> Reading[bool]:
        cursor, calls = self._cursor, self._plan.calls
        opened = yield from cursor.take(format_.opener)
        if opened is None or calls is None:
            return False
        call = CallPieces(calls, opened.groupdict(), self._add_to_call)
        self._is_in_arguments = call.is_live
        is_whole = (yield from format_.syntax.read(cursor, call)) and call.is_sound()
        self._is_in_arguments = False
        is_closed = is_whole and (yield from self._read_closer(format_))
        if is_whole and (is_closed or not format_.syntax.needs_closer):
            for piece in call.held:
                self._add_to_call(piece)
            return True
        if call.is_live and call.name:  # cut short, but passed on already
            cursor.advance(len(cursor.rest))
            cursor.record()
        return False

    def _read_closer(self, format_: CallFormat) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.skip_blank()
        if (yield from cursor.take(format_.closer)):
            return True
        is_cut = cursor.is_whole and format_.closer.regex.fullmatch(cursor.rest, partial=True)
        return bool(is_cut and cursor.advance(len(cursor.rest)))

    def _add_to_call(self, piece: Piece) -> None:
        if piece.kind == "call":
            self._count += 1
            self._in_prose = False
            self._blank.clear()
        if self._count == 1 or (self._plan.calls and self._plan.calls.is_parallel):
            self._pieces.append(piece)

    def _prose(self, text: str) -> None:
        if self._in_prose or text.strip():
            self._content("".join(self._blank) + text)
            self._in_prose = not self._plan.format.drops_loose_text
            self._blank.clear()
        else:
            self._blank.append(text)

    def _content(self, text: str) -> None:
        self._pieces.append(Piece("content", text))

    def _thought(self, text: str) -> None:
        self._pieces.append(Piece("reasoning", text))


def read_reply(plan: ReplyPlan, text: str) -> list[Piece]:
    reader = ReplyReader(plan)
    return merged([*reader.feed(text), *reader.flush()])
