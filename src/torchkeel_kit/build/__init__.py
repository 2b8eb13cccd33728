"""`keel build`: from a project's sources to manylinux wheels and conda packages."""
