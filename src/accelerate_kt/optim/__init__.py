"""Optimizers and gradient clipping over host, sharded and replicated parameters."""
