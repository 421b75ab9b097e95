"""accelerate-kt: Hugging Face Accelerate with routed experts kept in host memory.

The names in `__all__` are the public interface. Every submodule is private.
"""

# First, so that the patches never meet one of our modules half built.
import accelerate  # noqa: F401

from accelerate_kt.chunked_loss import chunk_loss
from accelerate_kt.config.plugin import KTransformersPlugin
from accelerate_kt.loading.from_pretrained import from_pretrained
from accelerate_kt.moe.summary import ExpertSummary, describe
from accelerate_kt.patching.series import install

__all__ = ["ExpertSummary", "KTransformersPlugin", "chunk_loss", "describe", "from_pretrained", "install"]
