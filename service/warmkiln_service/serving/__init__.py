"""The queue, the executor and the life of a request."""
