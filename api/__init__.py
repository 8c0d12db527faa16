"""The HTTP service: routes, middleware and the web page."""
