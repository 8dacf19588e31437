"""`warmkiln bench`: whole images, timed fairly. docs/performance.md has the method."""
