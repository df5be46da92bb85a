"""The HTTP routes, their schemas and the metrics."""
