"""Splits a model over ranks, by columns and by layers, and carries what they exchange."""
