"""Patches to torch."""
