"""Keys, and the way from a key to a loaded engine."""
