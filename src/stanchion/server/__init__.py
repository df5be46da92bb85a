"""HTTP: the routes, their transport, authentication and metrics."""
