"""The part of flash_attn.layers that ioattn provides."""
