"""Private: the formats in which publishers store quantised weights."""
