import pytest

from aenvd.node.monitors.memory_pressure import relief_percent


@pytest.mark.parametrize(("watermark", "relief"), [(0, 0), (20, 25), (60, 75), (80, 90), (98, 99)])
def test_pressure_ends_at_a_level_that_a_node_can_reach(watermark, relief):
    assert relief_percent(watermark) == relief
