"""The routes for teams, and for what a team keeps apart from its sandboxes."""
