"""Published modules that families share: how each is known in a file, and what its config is."""
