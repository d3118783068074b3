"""The image archive that `aenvd code-interpreter` uploads."""

import tarfile

from aenvd.kit.interpreter.template import _write_image


def test_a_layer_that_is_cached_behind_a_link_is_uploaded_whole(tmp_path):
    (tmp_path / "elsewhere.tar").write_bytes(b"the layer")
    (cached := tmp_path / "interpreter.tar").symlink_to(tmp_path / "elsewhere.tar")
    with tarfile.open(_write_image(cached, tmp_path)) as image:
        assert image.extractfile("system.tar").read() == b"the layer"
