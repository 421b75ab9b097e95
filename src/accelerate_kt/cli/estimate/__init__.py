"""`accelerate-kt estimate`: the memory that a job needs."""
