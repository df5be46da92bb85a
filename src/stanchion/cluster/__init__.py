"""Starts worker processes and notices when they die or freeze."""
