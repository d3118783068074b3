"""The routes that make, list and act on sandboxes."""
