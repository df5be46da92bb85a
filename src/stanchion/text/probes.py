"""Finds out what a chat template wants, by rendering small conversations with it."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from stanchion.text.dialect import Dialect
from stanchion.text.formats.marks import TAG
from stanchion.text.formats.regions import CallFormat
from stanchion.text.formats.table import LLAMA3_JSON
from stanchion.text.messages import ChatMessage, normalise
from stanchion.text.template import ChatTemplate
from stanchion.types.errors import InvalidRequestError

# Words that no template writes of itself.
ASKED, SAID, THOUGHT, RESULT, ANSWER, NOTE = (f"Zq{word}" for word in "abcdef")
NAME, KEY, VALUE, SECOND = (f"zq{word}" for word in "ghij")

PARAMETER = {"type": "string", "description": "A word"}
PARAMETERS = {"type": "object", "properties": {KEY: PARAMETER}, "required": [KEY]}
TOOL = {"name": NAME, "description": "Looks it up", "parameters": PARAMETERS}
NESTED = {"type": "object", "properties": {SECOND: PARAMETER}}
QUESTION = [{"role": "user", "content": ASKED}]
FOLLOW_UP = [{"role": "assistant", "content": ANSWER}, {"role": "user", "content": "Thanks"}]
THINKING_SWITCHES = ("enable_thinking", "thinking", "enable_reasoning", "think")


def tools_with(parameter: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    parameters = PARAMETERS | {"properties": {KEY: parameter}, "$defs": {"nested": NESTED}}
    return [{"type": "function", "function": TOOL | {"parameters": parameters}}]


def tool_loop(*names: str, **caller: str) -> list[ChatMessage]:
    arguments = json.dumps({KEY: VALUE})
    calls = [{"id": f"call_{n}", "function": {"name": n, "arguments": arguments}} for n in names]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": RESULT} for call in calls]
    return [*QUESTION, {"role": "assistant", "tool_calls": calls, **caller}, *results]


class Prober:
    def __init__(self, template: ChatTemplate, name: str) -> None:
        self._template, self._name = template, name

    def render(self, dialect: Dialect, messages: list[ChatMessage], /, **variables: Any) -> str:
        """Empty if the template refuses."""
        arranged = dialect.arrange(normalise(messages), LLAMA3_JSON)
        tools = [{"type": "function", "function": TOOL}]
        given = {"tools": tools, "add_generation_prompt": True} | variables
        try:
            return self._template.fill(self._name, list(map(dialect.spell, arranged)), given)
        except InvalidRequestError:
            return ""

    def first(
        self, options: Iterable[Dialect], messages: list[ChatMessage], *words: str
    ) -> Dialect | None:
        """The first dialect in which the words are shown, in their order."""
        return next((d for d in options if _in_order(self.render(d, messages), words)), None)

    def shown_call(self, dialect: Dialect) -> str:
        """What the template writes for one call, with whatever lies around it."""
        return self.render(dialect, tool_loop(NAME)).rpartition(ASKED)[2].partition(RESULT)[0]

    def garbles_later_calls(self, dialect: Dialect, written: CallFormat) -> bool:
        """DeepSeek's older templates open the section of calls only once in a conversation."""
        if written.section is None or written.is_bare:
            return False
        loop, opener = tool_loop(NAME), written.section.opener.lead
        once, twice = self.render(dialect, loop), self.render(dialect, loop + loop[1:])
        return 0 < once.count(opener) == twice.count(opener)

    def shows_documents(
        self, dialect: Dialect, documents: Sequence[object], variables: Mapping[str, Any]
    ) -> bool:
        """Asked for each request, since a template may read keys that these documents lack."""
        marked = [_with_text(document, f"{NOTE}{at}") for at, document in enumerate(documents)]
        shown = self.render(dialect, QUESTION, **{**variables, "documents": marked})
        return len(set(re.findall(rf"{NOTE}\d+", shown))) >= len(marked)

    def find_dialect(self) -> Dialect:
        source = self._template.sources[self._name]
        plain = Dialect(has_developer="'developer'" in source or '"developer"' in source)
        found = self.first([plain, replace(plain, content_as_parts=True)], QUESTION, ASKED)
        if found is None:  # it needs variables that only a request can give
            return plain
        return self._with_extras(self._with_turns(self._with_calls(found)))

    def _with_calls(self, dialect: Dialect) -> Dialect:
        options = [
            replace(
                dialect,
                shows_results=not hides_results,
                arguments_as_text=as_text,
                null_beside_calls=is_null,
                short_ids=is_short,
            )
            for hides_results, as_text, is_null, is_short in product((False, True), repeat=4)
        ]
        loop = tool_loop(NAME)
        # A template that prints an object as it stands was written for text.
        sound = (option for option in options if f"{{'{KEY}'" not in self.render(option, loop))
        as_text = replace(dialect, shows_calls=False)
        return (
            self.first(sound, loop, ASKED, VALUE, RESULT)
            or self.first(options, tool_loop(SECOND), ASKED, SECOND, RESULT)
            or self.first([as_text], loop, VALUE, RESULT)
            or replace(as_text, shows_results=False)
        )

    def _with_turns(self, dialect: Dialect) -> Dialect:
        options = [dialect, replace(dialect, one_call_a_turn=True)]
        dialect = self.first(options, tool_loop(NAME, SECOND), ASKED, SECOND) or dialect
        options = [dialect, replace(dialect, reasoning_key="thinking")]
        dialect = self.first(options, tool_loop(NAME, reasoning=THOUGHT), THOUGHT) or dialect
        apart = replace(dialect, text_beside_calls="own turn")
        options = [dialect, apart] if self._takes_a_turn_between(apart) else [dialect]
        question, *step = tool_loop(SECOND, content=SAID)
        talk = [question, *step, *step, *FOLLOW_UP]
        found = self.first(options, talk, *(SAID, SECOND, RESULT) * 2, ANSWER)
        return found or replace(dialect, text_beside_calls="result")

    def _takes_a_turn_between(self, dialect: Dialect) -> bool:
        """gpt-oss's takes one for the answer, and drops the loop's reasoning. Gemma 4's ends it,
        and opens no other for the call.
        """
        loop = tool_loop(NAME, reasoning=THOUGHT)
        silent, talking = (
            self.render(dialect, loop + tool_loop(SECOND, content=said)[1:]) for said in ("", SAID)
        )
        asked = self.render(dialect, QUESTION, add_generation_prompt=False)
        opening = TAG.search(self.render(dialect, QUESTION).removeprefix(asked))
        between = talking.partition(SAID)[2].partition(SECOND)[0]
        is_opened = opening is None or opening[0] in between
        return is_opened and (THOUGHT in talking or THOUGHT not in silent)

    def _shows_images(self) -> bool:
        def shown(*parts: Mapping[str, str]) -> str:
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": ASKED}]}]
            return self._template.fill(self._name, messages, {"add_generation_prompt": True})

        try:
            plain, pictured = shown(), shown({"type": "image"})
        except InvalidRequestError:
            return False
        is_printed = f"'{ASKED}'" in plain or f'"{ASKED}"' in plain  # as a list's text
        return ASKED in pictured and pictured.split() != plain.split() and not is_printed

    def _with_extras(self, dialect: Dialect) -> Dialect:
        def shown(**variables: Any) -> str:
            return self.render(dialect, QUESTION, **variables)

        switches = (s for s in THINKING_SWITCHES if shown(**{s: True}) != shown(**{s: False}))
        bare_tools = [{"name": NAME}, {**TOOL, "parameters": {"type": "object"}}]
        opened, unopened = (
            self.render(dialect, tool_loop(NAME), add_generation_prompt=on) for on in (True, False)
        )
        has_opening = shown() != shown(add_generation_prompt=False)
        nullable = tools_with(PARAMETER | {"type": ["string", "null"]})
        referred, inline = (
            shown(tools=tools_with(p)) for p in ({"$ref": "#/$defs/nested"}, NESTED)
        )
        return replace(
            dialect,
            shows_tools=NAME in shown(),
            shows_images=self._shows_images(),
            resumes_after_results=has_opening and opened == unopened,
            needs_whole_tools=not shown(
                tools=[{"type": "function", "function": f} for f in bare_tools]
            ),
            needs_single_types=bool(shown()) and not shown(tools=nullable),
            needs_plain_schemas=SECOND in inline and SECOND not in referred,
            thinking_switch=next(switches, None),
        )


def _with_text(document: object, text: str) -> object:
    if not isinstance(document, Mapping) or not document:
        return text
    key = max(document, key=lambda key: (key in ("text", "content"), len(str(document[key]))))
    return {**document, key: text}


def _in_order(text: str, words: Iterable[str]) -> bool:
    for word in words:
        _, found, text = text.partition(word)
        if not found:
            return False
    return True
