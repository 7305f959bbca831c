"""ioattn's stand-in for flash_attn.layers.rotary."""

from ioattn.compat.flash_attn.layers.rotary import *  # noqa: F403
