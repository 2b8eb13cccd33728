"""What a package's import does in the other packages that it imports. None of them is run."""
