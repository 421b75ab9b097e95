"""bitsandbytes' 4-bit layers under FSDP2 and ZeRO-3."""
