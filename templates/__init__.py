"""The console's Jinja pages."""
