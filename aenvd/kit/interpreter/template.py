"""`aenvd code-interpreter`: makes the image on this host, and has a running daemon build the template."""

import hashlib
import json
import shutil
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from aenvd._util.addresses import local_url, split_address
from aenvd._util.files import locked, replacing
from aenvd.config.schema import Config
from aenvd.errors import SetupError
from aenvd.kit.debian import BASE_PACKAGES, SUITE
from aenvd.kit.tools import print_progress, run, step
from aenvd.oci.manifest import host_architecture

NAME = "code-interpreter-v1"

# Part of the cached layer's file name. Raise it when what is taken from Debian or PyPI changes.
_RECIPE = 2
_LIBRARIES = "ipykernel jupyter-client tornado matplotlib pandas pydantic pil"
_CHARTS = "e2b-charts==1.1.0"
_CHARTS_SHA256 = "0581d39cb1410e2a103f07a1d9a614dd5852aba42767cd498f4ea6c0930f2cd9"
_HOME = "opt/interpreter"
_ENVIRONMENT = ["LANG=C.UTF-8", "PIP_BREAK_SYSTEM_PACKAGES=1", "PYDEVD_DISABLE_FILE_VALIDATION=1"]


def system_layer(deps: Path) -> Path:
    """Return the tar of Debian with Jupyter. It is built once, and no other part needs the network."""
    path = deps / f"interpreter-{_RECIPE}.tar"
    with locked(path.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=deps) as scratch:
        if path.exists():
            return path
        with step("Installing Jupyter, Matplotlib and pandas"), replacing(path) as draft:
            run(
                sys.executable,
                "-m",
                "pip",
                "download",
                "--no-deps",
                "--only-binary=:all:",
                "--dest",
                scratch,
                _CHARTS,
            )
            [wheel] = Path(scratch).iterdir()
            if hashlib.sha256(wheel.read_bytes()).hexdigest() != _CHARTS_SHA256:
                raise SetupError(f"{wheel.name} does not have the pinned SHA-256")
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(Path(scratch, "charts"))
            packages = ",".join([BASE_PACKAGES, *(f"python3-{name}" for name in _LIBRARIES.split())])
            hooks = [
                f"sync-in '{scratch}/charts' /usr/lib/python3/dist-packages",
                'chroot "$1" useradd --create-home --uid=1000 --shell=/bin/bash --groups=sudo user',
                'echo "user ALL=(ALL:ALL) NOPASSWD: ALL" > "$1/etc/sudoers.d/user"',
                # Import Matplotlib once, so that its font cache, which is slow to build, is in the image.
                'chroot "$1" runuser -u user -- env HOME=/home/user python3 -c "import matplotlib.pyplot"',
            ]
            options = ["--variant=minbase", "--format=tar", f"--include={packages}"]
            run(
                "mmdebstrap",
                *options,
                *(f"--customize-hook={hook}" for hook in hooks),
                SUITE,
                draft,
                progress_prefix="I: ",
            )
    return path


def _write_image(system: Path, folder: Path) -> Path:
    """Write the system layer and the server's files as an image archive, in the format of `docker save`."""
    with tarfile.open(folder / "server.tar", "w") as layer:
        for name in ("server.py", "startup.py", "bash.py"):
            shutil.copyfile(Path(__file__).with_name(name), folder / name)
            (folder / name).chmod(0o644)
            layer.add(folder / name, f"{_HOME}/{name}")
    layers, digests = {"system.tar": system, "server.tar": folder / "server.tar"}, []
    for path in layers.values():
        with path.open("rb") as file:
            digests.append(f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}")
    runtime = {"User": "user", "WorkingDir": "/home/user", "Env": _ENVIRONMENT}
    configuration = {
        "architecture": host_architecture(),
        "os": "linux",
        "config": runtime,
        "rootfs": {"diff_ids": digests},
    }
    (folder / "config.json").write_text(json.dumps(configuration))
    (folder / "manifest.json").write_text(json.dumps([{"Config": "config.json", "Layers": list(layers)}]))
    with tarfile.open(folder / "image.tar", "w", dereference=True) as image:
        for name, path in {
            **layers,
            **{name: folder / name for name in ("config.json", "manifest.json")},
        }.items():
            image.add(path, name)
    return folder / "image.tar"


def _checked_json(reply: httpx.Response) -> Any:
    if reply.is_error:
        raise SetupError(f"the daemon answered {reply.status_code}: {reply.text[:300]}")
    return reply.json() if reply.content else None


def _log(api: httpx.Client, route: str) -> Iterator[str]:
    """Yield the build's log lines until it ends. Raises SetupError if it fails."""
    offset = 0
    while True:
        status = _checked_json(api.get(f"{route}/status", params={"logsOffset": offset}))
        yield from status["logs"]
        offset += len(status["logs"])
        if status["status"] == "error" and not status["logs"]:
            raise SetupError(f"the build failed: {status['reason']['message']}")
        if status["status"] == "ready" and not status["logs"]:
            return
        time.sleep(0.5)


def build_template(config: Config, api_key: str) -> None:
    host, port = split_address(config.api_addr)
    url = local_url(host, port)
    try:
        with httpx.Client(base_url=url, headers={"X-API-Key": api_key}, timeout=600, trust_env=False) as api:
            build = _checked_json(api.post("/v3/templates", json={"name": NAME}))
            system = system_layer(config.deps)
            with step(f"Building the template {NAME}"):
                with (
                    tempfile.TemporaryDirectory(dir=config.deps) as scratch,
                    _write_image(system, Path(scratch)).open("rb") as file,
                ):
                    image = _checked_json(api.post("/images", content=file))["image"]
                route = f"/templates/{build['templateID']}/builds/{build['buildID']}"
                commands = {
                    "startCmd": f"exec python3 /{_HOME}/server.py",
                    "readyCmd": ": < /dev/tcp/127.0.0.1/49999",
                }
                _checked_json(api.post(f"/v2{route}", json={"fromImage": image, **commands}))
                for line in _log(api, route):
                    print_progress(f"    {line}")
    except httpx.TransportError as error:
        raise SetupError(f"cannot reach the daemon at {url} ({error}); start it with scripts/run") from None
