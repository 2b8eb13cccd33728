"""The operators behind `torchkeel.flash_attn`."""
