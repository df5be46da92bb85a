"""Calls with a pair of tags around each argument. Strings are bare, so the schema gives types."""

from dataclasses import dataclass
from typing import ClassVar

from stanchion.text.formats.marks import Cursor, Mark, Reading
from stanchion.text.formats.regions import Arguments, CallSink
from stanchion.text.formats.syntaxes.bare import ValueTypes
from stanchion.text.formats.syntaxes.json_text import escaped, to_json
from stanchion.text.grammar import values
from stanchion.text.grammar.lark import Lark, either, literal
from stanchion.text.grammar.schema import Schema, cases, standalone

# Templates that print a value with Jinja's `string` filter teach these too.
PYTHON_CONSTANTS = {"boolean": (True, False), "null": (None,)}


@dataclass(frozen=True, slots=True)
class Tagged:
    """The opener has the field {key}, and {is_string} where the model states the type itself."""

    opener: Mark
    closer: Mark

    needs_closer: ClassVar[bool] = True

    @property
    def marks(self) -> tuple[Mark, ...]:
        return self.opener, self.closer

    def read(self, cursor: Cursor, call: CallSink) -> Reading[bool]:
        call.begin(call.fields["name"])
        call.write("{")
        comma = ""
        yield from cursor.skip_blank()
        while opened := (yield from cursor.take(self.opener)):
            call.write(f"{comma}{to_json(opened['key'])}: ")
            stated = opened.groupdict().get("is_string")
            types = ValueTypes({} if stated else call.schema, opened["key"])
            if stated == "true" or types.is_always_text:
                call.write('"')
                yield from cursor.until([self.closer], lambda text: call.write(escaped(text)))
                ending = '"'
            else:
                parts: list[str] = []
                yield from cursor.until([self.closer], parts.append)
                ending = types.to_json("".join(parts))
            if not (yield from cursor.take(self.closer)):
                return False
            call.write(ending)
            comma = ", "
            yield from cursor.skip_blank()
        if not cursor.rest:
            return False
        call.write("}")
        return True

    def write(self, name: str, arguments: Arguments) -> str:
        return "".join(
            self.opener.write(key=key, is_string=to_json(isinstance(value, str)))
            + (value if isinstance(value, str) else to_json(value))
            + self.closer.write()
            for key, value in arguments.items()
        )

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        def member(key: str | None, spelled: str, value: object) -> str:
            if key is not None and not self.opener.reads(key=key, is_string="true"):
                raise ValueError(f"the key {key!r} cannot be written in this model's call syntax")
            if not (options := cases(value, schema, lark.effort)):
                raise ValueError(f"no value fits the key {key!r}")
            return either(self._member(lark, spelled, case, schema) for case in options)

        return values.arguments(lark, schema, member, comma="", is_sorted=False)

    def _member(self, lark: Lark, key: str, case: Schema, root: Schema) -> str:
        is_string, closer = case["type"] == "string", self.closer.lark()
        opener = lark.terminal(self.opener.lark(key=key, is_string=literal(to_json(is_string))))
        if is_string:
            text = values.bare_string(case, self.closer.write().strip())
            return f"{opener} {lark.terminal(f'{text} {closer}')}"
        constants = case.get("enum", PYTHON_CONSTANTS.get(case["type"], ()))
        pythonic = [literal(str(value)) for value in constants if case["type"] in PYTHON_CONSTANTS]
        return f"{opener} {either([lark.json(standalone(case, root)), *pythonic])} {closer}"
