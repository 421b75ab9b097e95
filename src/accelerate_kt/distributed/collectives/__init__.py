"""Collectives on nested tensors and on Python objects."""
