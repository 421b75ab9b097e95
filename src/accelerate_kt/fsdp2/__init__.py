"""Private: FSDP2 on CPU, and FSDP2 beside host experts."""
