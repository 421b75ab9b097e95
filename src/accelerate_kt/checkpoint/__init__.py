"""Saving and loading training state and models, on any number of ranks."""
