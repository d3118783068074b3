"""The console's scripts, styles and icons."""
