"""`aenv build` with a Dockerfile. test_like_docker_build.py compares more of them with Docker's."""

import re
from tarfile import LNKTYPE

import pytest
from e2b import Sandbox

from aenvd.snap.repo.backends.objects import DirectoryStore
from aenvd.snap.repo.catalog import Catalog
from tests.support.daemon import TIMEOUT
from tests.support.guest.actions import sh
from tests.support.images import busybox, entry, publish, tar
from tests.support.terminal import SMALL

pytestmark = pytest.mark.timeout(15 * TIMEOUT)

SECRET = "only-for-one-step-6a1f"
DOCKERFILE = r"""arg image
from --platform=$BUILDPLATFORM $image as tools
RUN --mount=type=secret,id=token wc -c </run/secrets/token >/length
RUN yes deleted-6a1f | head -c 16777216 >/scratch && sync && rm /scratch
FROM absent AS unused
FROM tools-template
ARG greeting="hello there"
env PATH=/app/bin:$PATH \
# the price is no variable
    PRICE='$5 $HOME' NOTE="${greeting}, $FROM_IMAGE"
COPY run.sh .
COPY --from=tools /length /
workdir "/app/my dir"
USER app
copy . ../
ADD bundle.tar unpacked/
USER root
RUN <<END
echo "building $greeting" | tee said
test ! -e /run/secrets/token && rm /etc/profile
END
HEALTHCHECK CMD wget -qO- localhost:8080/said
ENTRYPOINT ["httpd", "-fvv"]
CMD ["-p", "8080"]
"""


def root_layers(daemon, name):
    return Catalog(DirectoryStore(daemon.repository)).find(name).build("default").stacks[0]


def test_a_build_a_rebuild_and_a_failure(aenv, daemon, registry):
    image = publish(registry, "team/tools", busybox(), Env=["PATH=/bin", "FROM_IMAGE=the image"])
    aenv("pull", image, "--name", "tools-template", *SMALL)
    aenv.write(
        {
            "app/Dockerfile": "\ufeff" + DOCKERFILE.replace("\n", "\r\n"),
            "app/.dockerignore": "\ufeff*.log\r\n!kept.log\r\nDockerfile\r\n",
            "app/bin/hello": '#!/bin/sh\necho "$PRICE|$NOTE|$greeting"\n',
            "app/bundle.tar": tar(
                entry("./deep/one", b"1", uid=1234), entry("two", type=LNKTYPE, linkname="deep/one", uid=1234)
            ),
            **dict.fromkeys(["app/run.sh", "app/noise.log", "app/kept.log"], "text"),
            "token": SECRET,
        }
    )
    (aenv.folder / "app/bin/hello").chmod(0o755)
    building = (
        "build",
        "app",
        "--name",
        "app",
        "--build-arg",
        f"image={image}",
        "--secret",
        "id=token,src=token",
    )
    built = aenv.run(*building)
    assert built.returncode == 0 and re.search(r"\d building hello there", built.stderr), built.stderr

    box = Sandbox.create("app", request_timeout=TIMEOUT)
    checks = "hello; pwd; cat said /length; stat -c '%U %h' unpacked/two ../kept.log"
    checks += "; ls ../*.log /run.sh /etc/prof*"
    assert aenv("exec", box.sandbox_id, "sh", "-c", checks).splitlines() == [
        "$5 $HOME|hello there, the image|",
        "/app/my dir",
        "building hello there",
        str(len(SECRET)),
        "app 2",
        "root 1",
        "../kept.log",
        "/run.sh",
        "",
        "/etc/profile.d:",
        "00-aenv-path.sh",
    ]
    assert "user" not in box.files.read("/etc/passwd")
    assert sh(box, "id -un", user="user") == "user"
    assert "url:/said" in aenv("logs", "--start", box.sandbox_id)  # the health check reached the server
    base, layers = root_layers(daemon, "tools-template"), root_layers(daemon, "app")
    assert layers[: len(base)] == base
    stored = (path for path in daemon.home.rglob("*") if path.is_file() and path.stat().st_size < 200 << 20)
    assert [path for path in stored if SECRET.encode() in path.read_bytes()] == []
    published = (path for path in daemon.repository.rglob("*") if path.is_file())
    assert sum(path.read_bytes().count(b"deleted-6a1f\n") for path in published) * 13 < 1 << 20

    (aenv.folder / "app/kept.log").touch()
    again = aenv.run(*building)
    assert "nothing has changed" in again.stderr and "BuildKit" not in again.stderr, again.stderr
    assert aenv("run", "app", "wget", "-qO-", "localhost:8080/said") == "building hello there\n"

    aenv.write({"app/Dockerfile": DOCKERFILE + "RUN echo broken; exit 4\n"})
    failed = aenv.run(*building)
    assert failed.returncode == 1 and not re.search(r"\d building hello", failed.stderr)  # it was cached
    assert re.search(
        r"\naenv: the build failed: app/Dockerfile, line 25: .*exit code: 4: broken\n$", failed.stderr
    )
    assert root_layers(daemon, "app") == layers


def test_what_cannot_be_built_is_refused_before_a_builder_boots(aenv, registry):
    image = publish(registry, "plain", busybox())
    for text, words in {
        f"FROM {image}\nFETCH x": "line 2: unknown instruction",
        f"FROM {image}\nCOPY --from={image}:absent / /": "line 2: image",
        f"\nFROM --platform=linux/s390x {image}": "line 2: --platform=linux/s390x",
        "ARG image\nFROM $image": "line 2: FROM names no image",
        "RUN true": "line 1: RUN comes before any FROM",
    }.items():
        aenv.write({"Dockerfile": text})
        failed = aenv.run("build", ".", "--name", "refused")
        assert f"the build failed: Dockerfile, {words}" in failed.stderr and "BuildKit" not in failed.stderr
    assert "there is no template" in aenv.fails("start", "refused")
    assert "the build of the template refused has failed" in aenv.fails("run", "refused", "true")
