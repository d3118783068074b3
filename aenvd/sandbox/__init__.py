"""Sandboxes: their lifecycle, their records, and the instances that run them."""
