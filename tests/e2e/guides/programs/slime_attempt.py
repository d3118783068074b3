"""One attempt at a problem, through slime's sandbox code. The arguments are an image, and hosts to call."""

import asyncio
import json
import sys
from pathlib import Path

from slime.agent.sandbox import E2BSandbox, ensure_agent_user, exec_and_wait

IMAGE, *HOSTS = sys.argv[1:]
PROBLEM = "git init -q /repo && cd /repo && echo 'print(1 - 1)' > add.py && git add add.py"
AGENT = f"""
whoami
for host in {" ".join(HOSTS)}; do
    timeout 9 bash -c "cat < /dev/tcp/$host/8080" > /dev/null 2>&1 && echo "reached $host"
done
sed -i 's/-/+/' add.py
(exit 3)
"""
TEST = "cd /repo && test $(python3 add.py) = 2"


async def set_up(sandbox):
    await sandbox.exec(PROBLEM, check=True)
    await ensure_agent_user(sandbox, "/repo")


async def main():
    async with E2BSandbox(IMAGE) as work:
        await set_up(work)
        agent = await exec_and_wait(
            work, cmd=AGENT, time_budget_sec=300, tag="agent", user="agent", workdir="/repo", want_output=True
        )
        _, patch, _ = await work.exec("cd /repo && git diff", user="agent")
    await asyncio.to_thread(Path("patch").write_text, patch)
    async with E2BSandbox(IMAGE) as clean:
        await set_up(clean)
        before, _, _ = await clean.exec(TEST, user="agent")
        await clean.write_file("/workspace/patch", Path("patch"), user="agent")
        await clean.exec("cd /repo && git apply /workspace/patch", user="agent", check=True)
        after, _, _ = await clean.exec(TEST, user="agent")
    print(json.dumps({"agent": agent, "before": before, "after": after}))


asyncio.run(main())
