"""The results of a run of tests/lab/suite.py, kept in a folder so that a later run can carry on."""

import json
import re
import shutil
import threading
from collections import Counter


class Results:
    def __init__(self, folder, *, carry_on):
        self._log, self._failures = folder / "results.jsonl", folder / "failures"
        self._lock = threading.Lock()
        if not carry_on:
            self._log.unlink(missing_ok=True)
            shutil.rmtree(self._failures, ignore_errors=True)
        self._failures.mkdir(parents=True, exist_ok=True)
        self._log.touch()

    def _latest(self):
        return {each["test"]: each for each in map(json.loads, self._log.read_text().splitlines())}

    def _output_path(self, test):
        return self._failures / (re.sub(r"[^\w.]+", "-", test.removeprefix("tests/"))[:200] + ".txt")

    def passed(self):
        return {test for test, result in self._latest().items() if result["outcome"] == "passed"}

    def add(self, test, outcome, seconds, output):
        note = output
        self._output_path(test).unlink(missing_ok=True)
        if outcome == "failed":
            self._output_path(test).write_text(output)
            note = str(self._output_path(test))
        result = {"test": test, "outcome": outcome, "seconds": round(seconds, 1), "note": note}
        with self._lock, self._log.open("a") as log:
            log.write(json.dumps(result) + "\n")
            print(f"{outcome.upper():7} {seconds:6.1f}s  {test}  {note}".rstrip(), flush=True)

    def summarize(self, tests):
        """Returns whether each of `tests` has passed or was skipped."""
        latest = self._latest()
        results = [latest[test] for test in tests if test in latest]
        seconds = Counter()
        for result in results:
            seconds[result["test"].partition("::")[0]] += result["seconds"]
        print()
        for file, total in seconds.most_common():
            print(f"{total:7.0f}s  {file}")
        for result in results:
            if result["outcome"] != "passed":
                print(f"{result['outcome'].upper()} {result['test']}: {result['note']}")
        counts = Counter(result["outcome"] for result in results)
        counts["not run"] = len(tests) - len(results)
        words = [
            f"{counts[each]} {each}" for each in ("failed", "passed", "skipped", "not run") if counts[each]
        ]
        print(f"=== {', '.join(words)} in {seconds.total():.0f}s ===", flush=True)
        return not (counts["failed"] or counts["not run"])
