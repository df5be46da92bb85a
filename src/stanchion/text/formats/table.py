"""Every family's format, under the names of vLLM's parsers. docs/formats.md shows each."""
# ruff: noqa: RUF001 (DeepSeek's marks have full-width bars)

from dataclasses import replace

from stanchion.text.formats.marks import NOTHING, SPACE, Mark
from stanchion.text.formats.regions import CallFormat, Reasoning, Region, ReplyFormat
from stanchion.text.formats.syntaxes.json_text import JsonArguments, JsonCall
from stanchion.text.formats.syntaxes.literals import Literals
from stanchion.text.formats.syntaxes.tagged import Tagged


def _region(opener: str, closer: str) -> Region:
    return Region(Mark(opener), Mark(closer))


NEWLINE = Mark("\n")
NINE_CHARACTERS = Mark("call{index:05d}", pattern="[a-zA-Z0-9]{9}")

HERMES = CallFormat(
    Mark("<tool_call>\n"),
    JsonCall(),
    Mark("\n</tool_call>"),
    NEWLINE,
    signs=("<tool_call>", '"arguments"'),
)
LLAMA3_JSON = CallFormat(
    Mark("", pattern=r"(?=\{)"),
    JsonCall("parameters", needs_arguments=True),
    separator=Mark("; "),
    section=Region(Mark("", "<|python_tag|>", pattern=r"<\|python_tag\|>|(?=\{)"), NOTHING),
    is_bare=True,
    signs=("<|start_header_id|>", '"parameters"'),
)
QWEN3_CODER = CallFormat(
    Mark("<tool_call>\n<function={name}>\n"),
    Tagged(Mark("<parameter={key}>\n"), Mark("\n</parameter>\n")),
    Mark("</function>\n</tool_call>"),
    NEWLINE,
    signs=("<tool_call>", "<parameter="),
)
# These models sometimes leave out the outer tag.
QWEN3_CODER_UNWRAPPED = replace(
    QWEN3_CODER,
    opener=Mark("<function={name}>\n"),
    closer=Mark("</function>\n</tool_call>", "</function>"),
)
GLM = CallFormat(
    Mark("<tool_call>{name}\n", "<tool_call>{name}"),
    Tagged(
        Mark("<arg_key>{key}</arg_key>\n<arg_value>", "<arg_key>{key}</arg_key><arg_value>"),
        Mark("</arg_value>\n", "</arg_value>"),
    ),
    Mark("</tool_call>"),
    Mark("\n", ""),
    signs=("<arg_key>",),
)
MINIMAX_M2 = CallFormat(
    Mark('<invoke name="{name}">\n'),
    Tagged(Mark('<parameter name="{key}">'), Mark("</parameter>\n")),
    Mark("</invoke>\n"),
    section=_region("<minimax:tool_call>\n", "</minimax:tool_call>"),
    signs=("<minimax:tool_call>",),
)
DEEPSEEK_V31 = CallFormat(
    Mark("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>"),
    JsonArguments(),
    Mark("<｜tool▁call▁end｜>"),
    section=_region("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    opener=Mark("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n"),
    closer=Mark("\n```<｜tool▁call▁end｜>"),
    separator=NEWLINE,
)
DEEPSEEK_V32 = CallFormat(
    Mark('<｜DSML｜invoke name="{name}">\n'),
    Tagged(
        Mark('<｜DSML｜parameter name="{key}" string="{is_string}">'),
        Mark("</｜DSML｜parameter>\n"),
    ),
    Mark("</｜DSML｜invoke>\n"),
    section=_region("<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"),
)
DEEPSEEK_V4 = replace(
    DEEPSEEK_V32, section=_region("<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>")
)
KIMI_K2 = CallFormat(
    Mark("<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>"),
    JsonArguments(),
    Mark("<|tool_call_end|>"),
    section=_region("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ids=Mark("functions.{name}:{index}"),
    signs=("<|tool_calls_section_begin|>",),
)
MISTRAL = CallFormat(
    Mark("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
    JsonArguments(),
    ids=NINE_CHARACTERS,
    signs=("[TOOL_CALLS]", "[ARGS]"),
)
MISTRAL_LIST = CallFormat(
    NOTHING,
    JsonCall(may_have_id=True),
    separator=Mark(", "),
    section=Region(Mark("[TOOL_CALLS][", "[TOOL_CALLS] ["), Mark("]")),
    ids=NINE_CHARACTERS,
    signs=("[TOOL_CALLS]",),
)
GEMMA4 = CallFormat(
    Mark("<|tool_call>call:{name}{{"),
    Literals(":", ",", raw_quotes=('<|"|>', '<|"|>'), is_sorted=True),
    Mark("}}<tool_call|>"),
    signs=("<|tool_call>",),
)
PYTHONIC = CallFormat(
    Mark("{name}("),
    Literals("=", ", "),
    Mark(")"),
    Mark(", "),
    _region("[", "]"),
    is_bare=True,
)
LFM2 = replace(
    PYTHONIC,
    section=_region("<|tool_call_start|>[", "]<|tool_call_end|>"),
    is_bare=False,
    signs=("<|tool_call_start|>",),
)

# Harmony's header names a channel, and before or after it perhaps a recipient and a content type.
_START = rf"(?:<\|start\|>assistant)?{SPACE}"
_CHANNEL, _MESSAGE = r"<\|channel\|>", rf"{SPACE}<\|message\|>"
_TO = r"to=(?:functions\.)?(?P<name>[^\s<]{1,1024})"
_TYPE = rf"(?:{SPACE}(?:<\|constrain\|>)?{SPACE}\w{{1,16}})?"
HARMONY = ReplyFormat(
    (
        CallFormat(
            Mark(
                "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
                " to=functions.{name}<|channel|>commentary json<|message|>",
                pattern=rf"{_START}(?:{_CHANNEL}\w{{1,16}} {_TO}|{_TO}{SPACE}{_CHANNEL}\w{{1,16}})"
                + _TYPE
                + _MESSAGE,
            ),
            JsonArguments(),
            Mark("", pattern=r"<\|(?:call|end)\|>"),
            separator=None,
            is_bare=True,
            signs=("<|channel|>", "<|call|>"),
        ),
    ),
    Reasoning(
        Region(
            Mark("<|channel|>analysis<|message|>", pattern=f"{_START}{_CHANNEL}analysis{_MESSAGE}"),
            Mark("<|end|><|start|>assistant", pattern=r"<\|end\|>"),
        )
    ),
    Region(
        Mark(
            "<|channel|>final<|message|>",
            pattern=f"{_START}{_CHANNEL}(?:final|commentary){_TYPE}{_MESSAGE}",
        ),
        Mark("<|end|>", "<|return|>"),
    ),
    stop_tokens=("<|call|>", "<|return|>"),
)

THINK = ReplyFormat(reasoning=Reasoning(_region("<think>", "</think>")))
IMPLIED_THINK = ReplyFormat(reasoning=Reasoning(_region("<think>", "</think>"), is_implied=True))
GEMMA4_THOUGHT = Reasoning(_region("<|channel>thought\n", "<channel|>"))

# In the order in which they are tried on a model's files: bare ones last.
TOOL_PARSERS = {
    "hermes": ReplyFormat((HERMES,)),
    "qwen3_coder": ReplyFormat((QWEN3_CODER, QWEN3_CODER_UNWRAPPED)),
    "qwen3_xml": ReplyFormat((QWEN3_CODER, QWEN3_CODER_UNWRAPPED)),
    "glm45": ReplyFormat((GLM,)),
    "glm47": ReplyFormat((GLM,)),
    "minimax_m2": ReplyFormat((MINIMAX_M2,)),
    "deepseek_v3": ReplyFormat((DEEPSEEK_V3,)),
    "deepseek_v31": ReplyFormat((DEEPSEEK_V31,)),
    "deepseek_v32": ReplyFormat((DEEPSEEK_V32,)),
    "deepseek_v4": ReplyFormat((DEEPSEEK_V4,)),
    "kimi_k2": ReplyFormat((KIMI_K2,)),
    "mistral": ReplyFormat((MISTRAL, MISTRAL_LIST)),
    "gemma4": ReplyFormat((GEMMA4,), GEMMA4_THOUGHT),
    "openai": HARMONY,
    "lfm2": ReplyFormat((LFM2,)),
    "llama3_json": ReplyFormat((LLAMA3_JSON,)),
    "pythonic": ReplyFormat((PYTHONIC,)),
}
REASONING_PARSERS = {
    "deepseek_r1": IMPLIED_THINK,
    "qwen3": IMPLIED_THINK,
    "deepseek_v3": THINK,
    "glm45": THINK,
    "kimi_k2": THINK,
    "minimax_m2": THINK,
    "nemotron_v3": THINK,
    "mistral": ReplyFormat(reasoning=Reasoning(_region("[THINK]", "[/THINK]"))),
    "gemma4": ReplyFormat(reasoning=GEMMA4_THOUGHT),
    "openai_gptoss": replace(HARMONY, calls=()),
}
