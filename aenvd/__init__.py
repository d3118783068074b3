"""Self-hosted microVM sandboxes for training and running AI agents."""

__version__ = "0.1.0"
