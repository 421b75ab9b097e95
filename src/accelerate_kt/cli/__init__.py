"""Private: what the `accelerate` commands gain."""
