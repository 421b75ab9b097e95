"""Patches to Transformers."""
