"""The operators behind `torchkeel.grouped`."""
