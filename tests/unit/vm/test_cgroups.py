"""Tests on an imitation of /sys/fs/cgroup. tests/deploy/slow/test_cgroup_v2.py has a real OOM kill."""

from aenvd.vm.vmm import cgroups


def test_no_group_around_the_daemon_is_killed_whole(tmp_path, monkeypatch):
    (own := tmp_path / "mount/pod/container/node").mkdir(parents=True)
    container, outside = own.parent / "memory.oom.group", tmp_path / "memory.oom.group"
    for file in (container, outside):
        file.write_text("1\n")
    membership = cgroups._Membership(tmp_path / "mount", own, is_v2=True)
    monkeypatch.setattr(cgroups, "_own_memberships", lambda: {"memory": membership})
    with cgroups.open_cgroups("all", enabled=False) as groups:
        assert (container.read_text(), outside.read_text()) == ("0", "1\n")
        container.write_text("1\n")  # Kubernetes sets it again when it updates the container
        with groups.limited("vmm", cgroups.Limits(1, 1 << 30, 9)):
            assert container.read_text() == "0"


def test_a_group_that_is_busy_when_its_vmm_ends_is_removed_later(tmp_path):
    groups = cgroups.Cgroups({"pids": tmp_path}, None)
    with groups.limited("vmm", cgroups.Limits(1, 1 << 30, 9)):
        pass
    # In the imitation, the limit's file keeps the group from being removed, as a thread in it would.
    groups.remove_leftovers()
    (tmp_path / "vmm/pids.max").unlink()
    groups.remove_leftovers()
    assert not (tmp_path / "vmm").exists()
