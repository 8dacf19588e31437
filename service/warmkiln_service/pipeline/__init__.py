"""A request as a call of a diffusers pipeline."""
