"""`accelerate-kt export`: merged models and adapters from a checkpoint."""
