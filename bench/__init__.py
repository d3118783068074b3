"""Measurements. Each is a ratio to a baseline from the same run; docs/performance.md has the results."""
