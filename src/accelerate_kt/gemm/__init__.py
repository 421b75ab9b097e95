"""Private: multiplying each expert's rows by its own matrix, in torch or in a small compiled kernel."""
