"""Internal: reads wheels, conda packages, folders and libraries, and runs nothing in them."""
