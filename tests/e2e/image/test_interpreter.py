"""Builds the template with `aenvd code-interpreter`, and runs E2B's code interpreter client against it."""

import base64
import subprocess

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox

from tests.support.daemon import AENVD


@pytest.mark.timeout(900)
@pytest.mark.long
def test_code_runs_on_jupyter_and_keeps_its_variables(new_daemon):
    # The default size of a guest. The lab's 256 MiB does not hold two kernels, pandas and Matplotlib.
    daemon = new_daemon({"machine.mem_size_mib": 1024})
    built = subprocess.run(
        [*AENVD, "code-interpreter"], env=daemon.environment, capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    box = Sandbox.create(timeout=3600, envs={"OF_SANDBOX": "s"})

    ran = box.run_code(
        "import os, sys; x = 6; print(os.environ['OF_SANDBOX'] + os.environ['ONCE']); x * 7",
        envs={"ONCE": "o"},
    )
    assert ("".join(ran.logs.stdout), ran.text, ran.error) == ("so\n", "42", None)
    failed = box.run_code("print('before', file=sys.stderr); os.environ['ONCE']")
    assert (failed.error.name, "".join(failed.logs.stderr)) == ("KeyError", "before\n")
    assert "ONCE" in failed.error.traceback
    assert failed.execution_count == ran.execution_count + 1
    assert box.run_code("import pandas; pandas.DataFrame({'a': [1, 2]})").results[0].data == {"a": [1, 2]}
    assert "".join(box.run_code("echo $((1 + 2))", language="bash").logs.stdout) == "3\n"
    assert box.run_code("cd /usr; kept=k; false", language="bash").error.name == "CalledProcessError"
    with pytest.raises(TimeoutException):
        box.run_code("while :; do sleep 1000; done", language="bash", timeout=3)
    ran = box.run_code("echo $kept$OF_SANDBOX$ONCE$PWD", language="bash", envs={"ONCE": "o"})
    assert ("".join(ran.logs.stdout), ran.error) == ("kso/usr\n", None)

    ran = box.run_code(
        "import matplotlib.pyplot as plt; plt.bar(['a', 'b'], [1, 2]); plt.title('T'); plt.show()"
    )
    assert ran.error is None
    [picture] = ran.results
    assert base64.b64decode(picture.png).startswith(b"\x89PNG")
    assert (picture.chart.type.value, picture.chart.title, [bar.value for bar in picture.chart.elements]) == (
        "bar",
        "T",
        [1, 2],
    )

    with pytest.raises(TimeoutException):
        box.run_code("import time; time.sleep(1000)", timeout=3)
    box.pause()
    [child] = box.connect(timeout=3600).fork()
    assert [each.run_code(code).text for each, code in ((child, "x += 1; x"), (box, "x"))] == ["7", "6"]
    child.kill()

    context = box.create_code_context(cwd="/tmp")
    assert box.run_code("import os; os.getcwd(), 'x' in dir()", context=context).text == "('/tmp', False)"
    assert context.id in [each.id for each in box.list_code_contexts()]
    box.remove_code_context(context)
    assert box.run_code("os._exit(1)").error.name == "KernelDied"
    assert box.run_code("x").error.name == "NameError"
