"""Private: declaring patches and applying them to upstream."""
