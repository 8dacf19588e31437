"""A request's life, from its admission to its pictures."""
