"""ioattn's stand-in for flash_attn: its interface, computed by ioattn. Not FlashAttention."""

from flash_attn import flash_attn_interface as flash_attn_interface
from ioattn.compat.flash_attn import *  # noqa: F403
