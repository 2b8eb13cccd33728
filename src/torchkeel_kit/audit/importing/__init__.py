"""What importing a package would do, worked out from its Python source. None of it is run."""
