"""This process and its machine: limits, folders, child processes. It knows nothing of models."""
