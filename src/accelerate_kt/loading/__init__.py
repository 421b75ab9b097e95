"""Loading a checkpoint so that each rank reads only its own experts, straight into their storage format."""
