"""`keel new`: starts a project from the template."""
