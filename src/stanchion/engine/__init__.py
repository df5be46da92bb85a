"""Admits requests and drives the core against the workers, on an asyncio loop."""
