"""Runs pipelines with no weights, to learn which calls they make."""
