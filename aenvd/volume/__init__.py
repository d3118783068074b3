"""Volumes: host directories with a quota, that sandboxes share."""
