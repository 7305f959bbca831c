"""ioattn's stand-in for flash_attn.flash_attn_interface."""

from ioattn.compat.flash_attn.flash_attn_interface import *  # noqa: F403
