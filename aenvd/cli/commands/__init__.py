"""The commands, a family to a module. `aenvd.cli.root` lists them."""
