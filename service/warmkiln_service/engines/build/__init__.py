"""Building a plan: the queue, its budget, and the subprocess that compiles."""
