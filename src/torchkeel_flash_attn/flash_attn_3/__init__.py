"""Libraries look for this to learn that FlashAttention-3 is there. Here it is torchkeel."""
