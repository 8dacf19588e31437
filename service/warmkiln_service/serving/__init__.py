"""A replica: what it offers, and the life of a request."""
