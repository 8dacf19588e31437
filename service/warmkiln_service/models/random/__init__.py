"""Real architectures with seeded random weights, for benchmarks."""
