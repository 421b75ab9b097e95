"""Which upstream release is imported, for fixes that only some releases need."""

from _accelerate_kt_hook import release

__all__ = ["release"]
