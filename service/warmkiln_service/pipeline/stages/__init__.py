"""A job's stages."""
