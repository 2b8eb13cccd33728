"""The CUDA backend. `import keel_template` finds and loads the library in this package."""
