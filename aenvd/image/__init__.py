"""Making root filesystems: the guest kit, OCI images and template builds."""
