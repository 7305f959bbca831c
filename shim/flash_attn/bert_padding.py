"""ioattn's stand-in for flash_attn.bert_padding."""

from ioattn.compat.flash_attn.bert_padding import *  # noqa: F403
