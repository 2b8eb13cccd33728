"""The operators behind every form of attention."""
