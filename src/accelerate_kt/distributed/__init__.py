"""Process groups, CPU affinity, collectives and unwrapping."""
