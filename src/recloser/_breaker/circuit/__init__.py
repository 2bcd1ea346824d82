"""Whether the dependency is failing, and which calls go while it is."""
