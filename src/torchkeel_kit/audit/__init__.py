"""`keel audit`. The command is the interface; these modules are internal."""
