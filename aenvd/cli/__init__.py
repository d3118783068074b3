"""`aenv`, the command line. It speaks HTTP only, and imports nothing of the daemon."""
