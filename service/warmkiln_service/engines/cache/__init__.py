"""The cache service, as a replica uses it."""
