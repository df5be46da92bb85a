"""Thinking that a client asks not to see travels in its block's signature, as at Anthropic.

So the next turn's prompt still holds it, as models that think between calls expect.
"""

import base64

from stanchion.types import checks

PREFIX = "stanchion:"  # a history may also hold Anthropic's own signatures


def seal(thought: str) -> str:
    return PREFIX + base64.b64encode(thought.encode()).decode()


def unseal(signature: object) -> str:
    if not isinstance(signature, str) or not signature.startswith(PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(PREFIX), validate=True).decode()
    except ValueError:
        raise checks.refuse("signature", "sent back unchanged", signature) from None
