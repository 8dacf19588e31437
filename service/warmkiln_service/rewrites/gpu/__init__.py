"""Rewrites for a GPU. They are plain tensor operations, and inductor writes their kernels."""
