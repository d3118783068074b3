"""Making root filesystems: the guest kit and its `base` template."""
