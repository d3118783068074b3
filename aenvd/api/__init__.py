"""E2B's API: the control plane, and the envd surface. Only this package knows E2B's spellings."""
