"""`keel path`: where the kit keeps the files that other tools use."""
