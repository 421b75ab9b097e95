"""The states of an expert weight, and its storage in each."""
