"""The thinking that DeepSeek-R1 and Qwen3 write before they answer."""

from collections.abc import Sequence

from stanchion.text.detokenizer import Utf8Decoder, partial_match
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.request import ANY_TOKEN

OPEN, CLOSE = "<think>", "</think>"
OVERRUN_TOKENS = 16  # that thinking may take past its budget, to finish a character


def starts_in_thought(prompt: str, is_continued: bool, is_wanted: bool) -> bool:
    """R1's prompt opens the block, and Qwen3 opens its own unless the prompt has closed one."""
    if is_continued:
        return prompt.rfind(OPEN) > prompt.rfind(CLOSE)
    ending = prompt.rstrip()
    return ending.endswith(OPEN) or (is_wanted and not ending.endswith(CLOSE))


class ThoughtReader:
    """Parts the text before the closing tag from the text after it."""

    def __init__(self) -> None:
        self.is_thinking = True
        self._may_open = True
        self._held = ""

    def feed(self, text: str) -> tuple[str, str]:
        """The thought and the answer that are now certain."""
        if not self.is_thinking:
            return "", text
        text, self._held = self._held + text, ""
        if self._may_open:
            if OPEN.startswith(text.lstrip()):
                self._held = text
                return "", ""
            self._may_open = False
            text = _without_opening(text)
        thought, closed, answer = text.partition(CLOSE)
        if closed:
            self.is_thinking = False
            return thought, answer
        certain = partial_match(text, CLOSE)
        self._held = text[certain:]
        return text[:certain], ""

    def flush(self) -> str:
        text, self._held = self._held, ""
        return _without_opening(text) if self._may_open else text


def _without_opening(text: str) -> str:
    return text.partition(OPEN)[2] if text.lstrip().startswith(OPEN) else text


class ThinkingBudget:
    """A constraint that writes the closing tag once thinking has taken `budget` tokens."""

    def __init__(self, tokenizer: Tokenizer, budget: int) -> None:
        self._tokenizer, self._budget = tokenizer, budget
        self._closing = tokenizer.encode_fragment(CLOSE)

    def allowed(self, generated: Sequence[int]) -> int:
        if not 0 <= len(generated) - self._budget < OVERRUN_TOKENS + len(self._closing):
            return ANY_TOKEN
        for end in range(self._budget, min(len(generated), self._budget + OVERRUN_TOKENS) + 1):
            decoder = Utf8Decoder(errors="replace")
            if CLOSE in decoder.decode(self._tokenizer.spell(generated[:end])):
                break
            if not decoder.getstate()[0] or end == self._budget + OVERRUN_TOKENS:
                unwritten = self._closing[len(generated) - end :]
                return 1 << unwritten[0] if unwritten else ANY_TOKEN
        return ANY_TOKEN
