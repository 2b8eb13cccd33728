"""`keel develop`: an editable install that builds again when it is imported."""
