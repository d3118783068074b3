"""The HTTP server, and the way from it to a port in a guest."""
