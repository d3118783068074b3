"""Prepare a repository with a failing test once, try eight patches in eight forks, and show the best."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from e2b import CommandExitException, Sandbox

from aenvd.client import Branches

PROJECT = "/home/user/stats"
SOURCE = """\
def median(numbers):
    ordered = sorted(numbers)
    half = len(ordered) // 2
    return {}
"""
TESTS = """\
from stats import median

failed = False
for numbers, expected in [([9, 1, 2], 2), ([1, 9, 2, 3], 2.5), ([7], 7)]:
    passed = median(numbers) == expected
    print("pass" if passed else "FAIL", numbers)
    failed |= not passed
raise SystemExit(failed)
"""
TEST_COUNT = 3
BUG = "ordered[half]"
# What a model might try in its place.
ATTEMPTS = [
    "ordered[half - 1]",
    "numbers[half]",
    "sum(ordered) / len(ordered)",
    "(ordered[half] + ordered[half - 1]) / 2",
    "(ordered[0] + ordered[-1]) / 2",
    "(ordered[half] + ordered[~half]) / 2",
    "(ordered[half] + ordered[~half]) // 2",
    "ordered[half] - 0.5",
]


def grade(box: Sandbox) -> int:
    """How many tests pass."""
    try:
        report = box.commands.run("python3 -B test_stats.py", cwd=PROJECT, timeout=300).stdout
    except CommandExitException as failure:
        report = failure.stdout
    return report.count("pass")


def prepare() -> Sandbox:
    box = Sandbox.create(timeout=900)
    box.files.write(f"{PROJECT}/stats.py", SOURCE.format(BUG))
    box.files.write(f"{PROJECT}/test_stats.py", TESTS)
    commit = "git -c user.name=example -c user.email=example@localhost commit -qm 'Add median'"
    box.commands.run(f"git init -q && git add . && {commit}", cwd=PROJECT, timeout=300)
    if grade(box) == TEST_COUNT:
        raise RuntimeError("there is nothing to fix")
    return box


def roll_out(box: Sandbox, attempt: str) -> int:
    box.files.write(f"{PROJECT}/stats.py", SOURCE.format(attempt))
    return grade(box)


def compete(boxes: list[Sandbox], attempts: list[str]) -> str:
    """Returns the scores and the winner's diff."""
    with ThreadPoolExecutor(len(boxes)) as threads:
        scores = list(threads.map(roll_out, boxes, attempts))
    with Branches(boxes[scores.index(max(scores))]) as winner:
        patch = winner.patch(path=f"{PROJECT}/stats.py").text
    lines = (f"{score} passed: {attempt}\n" for score, attempt in zip(scores, attempts, strict=True))
    return f"{''.join(lines)}\n{patch}"


def best_of_forks(attempts: list[str]) -> str:
    with ExitStack() as cleanup:
        prepared = cleanup.enter_context(prepare())
        forks = prepared.fork(count=len(attempts), timeout=900)
        return compete([cleanup.enter_context(fork) for fork in forks], attempts)


if __name__ == "__main__":
    print(best_of_forks(ATTEMPTS), end="")
