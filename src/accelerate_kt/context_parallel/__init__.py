"""Context parallelism: each rank runs a part of every sequence."""
