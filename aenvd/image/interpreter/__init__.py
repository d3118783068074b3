"""The `code-interpreter-v1` template. `server` and `startup` run in its guests, never here."""
