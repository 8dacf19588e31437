"""Finding, hashing and loading checkpoints."""
