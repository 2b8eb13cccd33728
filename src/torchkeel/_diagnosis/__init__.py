"""The reports of `python -m torchkeel`. `import torchkeel` loads none of this."""
