"""From the settings and a request's shape to the engines that could serve it."""
