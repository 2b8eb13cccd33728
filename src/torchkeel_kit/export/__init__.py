"""`keel export`: lays built packages out for another system."""
