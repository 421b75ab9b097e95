"""Private: 4-bit and FP8 weights under FSDP2 and DeepSpeed."""
