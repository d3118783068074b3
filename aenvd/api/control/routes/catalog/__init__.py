"""The routes for templates, their builds, and snapshots."""
