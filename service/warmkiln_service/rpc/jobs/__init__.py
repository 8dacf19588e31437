"""Jobs on a replica: the calls that answer for them, and the worker that runs them."""
