"""Finding a model's expert layers, and taking over their forward pass."""
