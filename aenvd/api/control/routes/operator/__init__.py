"""The routes about nodes and their administration."""
