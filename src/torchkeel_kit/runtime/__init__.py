"""Code that the build puts into a project's package, which then needs no kit to run."""
