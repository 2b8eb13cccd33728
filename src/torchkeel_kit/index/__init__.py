"""`keel index`: a static site that pip, uv, conda and pixi install from."""
