"""Of these, torchkeel has only the rotary embedding."""
