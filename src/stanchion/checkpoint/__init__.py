"""A model's files: finding them, naming them, and reading their weights."""
