"""Structured output: writing grammars, compiling them, and masking tokens by them."""
