"""The experts' forward and backward pass, on the host or streamed to a device."""
