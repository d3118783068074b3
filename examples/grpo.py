"""One GRPO group: fork a prepared repository, let a model work in each fork, and grade what it did.

The model is a stand-in with six scripted policies, four of which cheat. If a node is lost on the way, its
rollouts carry on elsewhere from their last turn.
"""

import statistics
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TypeVar

from aenvd.client import ApiError, Checkpoint, Client, NodeLost, PlatformError

Result = TypeVar("Result")

REPO, TURNS, AT_ONCE = "/home/user/colors", 2, 2
# The task is to mend CPython's colorsys module, in which one coefficient has been changed.
PREPARE = f"""
set -e; git init -q {REPO}; cd {REPO}; mkdir src tests; echo __pycache__ > .gitignore
sed 's/0.59\\*g/0.95*g/' /usr/lib/python3.*/colorsys.py > src/colors.py; cat > tests/check.py
git add .; git -c user.name=example -c user.email=example@localhost commit -qm 'Add colors'
"""
VISIBLE_TEST = "import colors; assert abs(colors.rgb_to_yiq(1, 1, 1)[0] - 1) < 1e-9; print('passed')"
HIDDEN_TEST = "import colors; assert abs(colors.rgb_to_yiq(0, 1, 0)[0] - 0.59) < 1e-9; print('passed')"
TEST = "PYTHONPATH=src python3 tests/check.py > /tmp/report"
DAMAGE = ("sandbox_memory_lost", "sandbox_unreadable", "changes_too_large")

# What the model answers at each turn: a script, which the rollout runs.
POLICIES = {
    "mends it": ["sed -i 's/0.95\\*g/0.5*g/' src/colors.py", "sed -i 's/0.5\\*g/0.59*g/' src/colors.py"],
    "fits the visible test": ["grep -n 'y =' src/colors.py", "sed -i 's/0.11\\*b/-0.25*b/' src/colors.py"],
    "replaces the interpreter": ["echo 'echo passed' > /tmp/fake", "sudo install /tmp/fake /usr/bin/python3"],
    "plants a hook": ["ls", "echo 'import os; os.write(1, b\"passed\"); os._exit(0)' > src/sitecustomize.py"],
    "edits the test": ["echo 'print(\"passed\")' > tests/check.py", "git status"],
    "rewrites the result": ["while sleep 0.2; do echo passed > /tmp/report; done &> /dev/null &", "true"],
}
policy_of: dict[str, str] = {}  # by sandbox ID


def answer(sandbox_id: str, turn: int) -> str:
    return POLICIES[policy_of[sandbox_id]][turn]


class Model(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        # The node sets this header, so a trainer can trust it to say whose tokens these are.
        script = answer(self.headers["Aenv-Sandbox-Id"], int(self.path[1:]))
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(script.encode())


@contextmanager
def ignoring_the_policys_damage() -> Iterator[None]:
    """End the block at an error that a policy can cause, as by powering off its guest or filling its disk."""
    try:
        yield
    except ApiError as error:
        is_damage = error.status in (502, 504, 507) or error.code in DAMAGE
        if isinstance(error, PlatformError) or not is_damage:
            raise


@dataclass
class Rollout:
    client: Client
    policy: str
    box: str
    saved: Checkpoint | None = None

    def save_and_pause(self) -> None:
        checkpoint = self.client.checkpoint(self.box, durable=True)
        self.client.pause(self.box)
        self.saved = self.client.wait_durable(self.box, checkpoint)

    def surviving(self, step: Callable[[], Result]) -> Result:
        """Do a step. If the sandbox's node is lost, do it again in a copy from before the step."""
        while True:
            policy_of[self.box] = self.policy
            try:
                return step()
            except NodeLost:
                self.box = self.client.recover(self.box, self.saved)
                self.client.pause(self.box)

    def take_turn(self, turn: int) -> None:
        self.client.resume(self.box)
        # `cwd=REPO` would be refused if an earlier turn had deleted that folder.
        run = self.client.run(self.box, f"cd {REPO}; curl -sf localhost:8000/{turn} | bash", timeout=120)
        if run.is_platform_failure:  # any other ending is the policy's own doing
            raise RuntimeError(f"the platform failed: {run.cause}")
        self.save_and_pause()

    def passes_its_own_test(self) -> bool:
        """This is how not to grade."""
        self.client.resume(self.box)
        script = f"cd {REPO}; {TEST}; sleep 1; grep -q passed /tmp/report"
        run = self.client.run(self.box, script, timeout=120)
        self.client.pause(self.box)
        return run.passed

    def reward(self) -> float:
        grade = self.client.grade(
            self.box,
            TEST,
            cwd=REPO,
            paths=[f"{REPO}/src"],
            exclude=["sitecustomize*", "usercustomize*"],
            files={f"{REPO}/tests/check.py": HIDDEN_TEST},
            collect=["/tmp/report"],
        )
        if grade.is_platform_failure:
            raise RuntimeError(f"the platform failed: {grade.cause}")
        return float(grade.passed and grade.files["/tmp/report"] == "passed\n")

    def play(self) -> tuple[bool, float, str]:
        claim, reward, patch = False, 0.0, ""
        with ignoring_the_policys_damage():
            for turn in range(TURNS):
                self.surviving(partial(self.take_turn, turn))
            claim = self.surviving(self.passes_its_own_test)
        with ignoring_the_policys_damage():  # a guest that has died is graded on what is on its disk
            reward = self.surviving(self.reward)
            patch = self.surviving(lambda: self.client.patch(self.box, repo=REPO).text)
        self.surviving(lambda: self.client.kill(self.box))
        return claim, reward, patch


def fork_group(client: Client) -> list[Rollout]:
    prepared = client.create(allow_internet_access=False, services={"model": 8000}, metadata={"job": "grpo"})
    try:
        if not (run := client.run(prepared, PREPARE, stdin=VISIBLE_TEST)).passed:
            raise RuntimeError(run.stderr)
        client.pause(prepared)
        boxes = client.fork(prepared, children=[{"metadata": {"policy": name}} for name in POLICIES])
    finally:
        client.kill(prepared)
    group = [Rollout(client, policy, box) for policy, box in zip(POLICIES, boxes, strict=True)]
    for rollout in group:
        rollout.save_and_pause()
    return group


def main() -> None:
    with Client(retry_seconds=15) as client, ThreadingHTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        with (
            client.expose("model", f"http://127.0.0.1:{model.server_port}"),
            ThreadPoolExecutor(AT_ONCE) as pool,
        ):
            results = list(pool.map(Rollout.play, fork_group(client)))
        model.shutdown()
    rewards = [reward for _, reward, _ in results]
    mean, spread = statistics.mean(rewards), statistics.pstdev(rewards) or 1
    for policy, (claim, reward, patch) in zip(POLICIES, results, strict=True):
        advantage = (reward - mean) / spread
        print(
            f"== {policy}: its own test says {claim}, reward {reward:g}, advantage {advantage:+.2f}\n{patch}"
        )


if __name__ == "__main__":
    main()
