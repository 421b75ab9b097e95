"""Private: loading a checkpoint so that each rank reads only its own experts, in the form in which it keeps them."""
