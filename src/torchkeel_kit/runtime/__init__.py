"""Python that the build copies into a project's package, which then needs no kit to run."""
