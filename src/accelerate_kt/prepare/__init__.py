"""What `Accelerator.prepare` does with KT on, or under FSDP2."""
