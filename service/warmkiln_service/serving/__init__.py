"""The queue, the device thread and the life of a request."""
