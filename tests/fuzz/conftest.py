from tests.faults.conftest import box, daemon, new_daemon, shared_daemon  # noqa: F401
