"""A job is a list of stages. `sequence` lists them and runs them, and each has a file."""
