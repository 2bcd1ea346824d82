"""How many calls may run at a time, and which go while the dependency is slow."""
