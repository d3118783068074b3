"""Many nodes behind one address: the gateway, the scheduler, and a node's part in a cluster."""
