"""The README's start, on a Debian that has neither Python nor any other package of aenvd's."""

import re

from tests.deploy.slow.machine import CHECKOUT, booted, kernel_left_alone
from tests.support import readme
from tests.support.daemon import TIMEOUT, eventually

_EXAMPLE = (
    f"{readme.EXAMPLE}\nprint(*(each.files.read('app/counter.py') == SOURCE for each in (*children, copy)))"
)


def test_the_run_script_serves_the_readmes_example(tmp_path):
    with kernel_left_alone(), booted(tmp_path / "root") as machine:
        assert not machine.path("/usr/bin/python3").exists()
        # The script's downloads are done first, so that the daemon and its guests need no route out.
        for command in ("scripts/setup", ".venv/bin/aenvd setup", ".venv/bin/pip install e2b"):
            machine.run(*command.split(), online=True)
        (printed := machine.path("/root/printed")).touch()
        options = ["--unit=run", "--same-dir", "--property=StandardOutput=file:/root/printed"]
        machine.run("systemd-run", *options, f"{CHECKOUT}/scripts/run")
        eventually(lambda: "# The console is at" in printed.read_text(), 10 * TIMEOUT)
        exports = dict(re.findall(r"(?m)^export (\w+)=(.*)$", printed.read_text()))
        assert machine.output(".venv/bin/python", input=_EXAMPLE, env=exports).split() == ["True"] * 17
