"""One running microVM: its VMM, its network, and the link to its agent."""
