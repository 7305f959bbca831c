"""Exact, IO-aware attention for JAX, on the CPU and on NVIDIA's GPUs. It needs no PyTorch."""

from ioattn_jax._attention import dot_product_attention
from ioattn_jax._flax import flax_attention
from ioattn_jax._library import VERSION as __version__

__all__ = ["__version__", "dot_product_attention", "flax_attention"]
