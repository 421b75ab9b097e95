"""FSDP2 for everything but the host experts, on an accelerator or on CPU. `dense.py` is the place to start."""
