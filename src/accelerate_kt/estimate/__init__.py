"""Private: `accelerate-kt estimate`, which tells from a model's config how much memory a job needs."""
