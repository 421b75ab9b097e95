"""Quantized weight formats, one in each file."""
