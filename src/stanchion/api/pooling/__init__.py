"""Embeddings, classes and scores: the routes of a model that gives vectors."""
