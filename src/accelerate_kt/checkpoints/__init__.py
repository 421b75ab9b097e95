"""Private: checkpoints that are all or nothing, and that load on any number of ranks."""
