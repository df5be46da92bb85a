"""How models mark the reasoning, content and tool calls in a reply."""
