"""Every patch to a library other than Accelerate. docs/patches.md lists them."""
