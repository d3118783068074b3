"""The web console. It is a client of the HTTP API, so it runs on a node and on a gateway alike."""
