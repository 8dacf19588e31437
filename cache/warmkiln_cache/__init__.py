"""The cache service. It knows keys and bytes, and nothing of torch or diffusion."""
