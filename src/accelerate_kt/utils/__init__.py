"""Helpers that know nothing about experts or ranks."""
