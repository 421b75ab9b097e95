"""Private: the formats in which quantised weights are stored."""
