"""Requests, steps, configuration and errors. Imports the standard library only."""
