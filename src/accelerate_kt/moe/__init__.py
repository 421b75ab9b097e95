"""The expert engine: it finds a model's routed experts, keeps them in host memory and runs them."""
