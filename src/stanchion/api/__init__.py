"""Requests and replies in each API's words, with no HTTP. Every public face goes through it."""
