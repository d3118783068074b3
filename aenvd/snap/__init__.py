"""Bytes at rest: layers, stacks, the devices that export them, and the repository."""
