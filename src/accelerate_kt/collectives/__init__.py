"""Collectives on objects and tensors: few shapes for devices that compile each one, and fixes for every device."""
