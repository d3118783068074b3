"""The files of a sandbox or a volume: their pages and forms, and their uploads and downloads."""
