"""Support for models whose experts kt-kernel has wrapped, in place of our engine."""
