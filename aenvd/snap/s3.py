"""The `oss` backend: the repository in a bucket of any S3 that honours conditional writes."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
import botocore.session
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.credentials import CredentialResolver, ProcessProvider
from botocore.exceptions import BotoCoreError, ClientError

from aenvd.config import OssConfig
from aenvd.errors import DataLost, SetupError, StorageError
from aenvd.files import MIB, storage_errors
from aenvd.snap.objects import Listed, Stored

_ABSENT = ("NoSuchKey", "404")
_OVERTAKEN = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
# With no type of its own, SeaweedFS compresses a file, and must inflate megabytes to serve any range.
_LABEL = {"ContentType": "application/vnd.aenvd.blob"}
_TRANSFERS = TransferConfig(multipart_threshold=32 * MIB, multipart_chunksize=16 * MIB, max_concurrency=4)


def _client(config: OssConfig) -> Any:
    session, keys = botocore.session.Session(), {}
    if config.credential_process:
        profiles = {"profiles": {"aenvd": {"credential_process": config.credential_process}}}
        provider = ProcessProvider("aenvd", lambda: profiles)
        session.register_component("credential_provider", CredentialResolver([provider]))
    elif config.access_key_id:
        keys = {
            "aws_access_key_id": config.access_key_id,
            "aws_secret_access_key": config.access_key_secret,
            "aws_session_token": config.security_token or None,
        }
    behaviour = Config(
        s3={"addressing_style": config.addressing_style},
        connect_timeout=5,
        read_timeout=20,
        retries={"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=96,
        # Many stores reject the checksum trailers that boto3 would add. We hash every chunk ourselves.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session(botocore_session=session, region_name=config.region, **keys).client(
        "s3", endpoint_url=config.endpoint or None, config=behaviour
    )


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


class S3Store:
    def __init__(self, config: OssConfig) -> None:
        self._bucket = config.bucket
        self._prefix = f"{config.prefix.strip('/')}/".lstrip("/")
        try:
            self._s3 = _client(config)
        except (BotoCoreError, ValueError) as error:
            raise SetupError(f"backend.oss is not usable: {error}") from None

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    @contextmanager
    def _errors(self, doing: str) -> Iterator[None]:
        with storage_errors(doing):
            try:
                yield
            except (BotoCoreError, ClientError, Boto3Error) as error:
                absent = isinstance(error, ClientError) and _code(error) in _ABSENT
                raise (DataLost if absent else StorageError)(
                    f"could not {doing} in bucket {self._bucket}: {error}"
                ) from error

    def check(self) -> None:
        """A store that ignored conditions would let two writers corrupt a name, so it is refused."""
        key = f"probes/{secrets.token_hex(8)}"
        try:
            self.put(key, b"first")
            ignored = self.swap(key, None, b"second") or self.swap(key, f'"{"0" * 32}"', b"third")
            self.delete(key)
        except StorageError as error:
            raise SetupError(f"{error}; check the keys under backend.oss") from None
        if ignored:
            raise SetupError(
                f"bucket {self._bucket} ignores If-Match or If-None-Match on writes; use another S3"
            )

    def local_path(self, key: str) -> None:
        return None

    def get(self, key: str) -> Stored | None:
        try:
            with self._errors(f"read {key}"):
                reply = self._s3.get_object(**self._at(key))
                return Stored(reply["Body"].read(), reply["ETag"])
        except DataLost:
            return None

    def read(self, key: str, start: int, length: int) -> bytes:
        with self._errors(f"read {key}"):
            reply = self._s3.get_object(**self._at(key), Range=f"bytes={start}-{start + length - 1}")
            content: bytes = reply["Body"].read(length + 1)
            return content

    def get_file(self, key: str, target: Path) -> None:
        with self._errors(f"read {key}"):
            self._s3.download_file(**self._at(key), Filename=str(target), Config=_TRANSFERS)

    def exists(self, key: str) -> bool:
        try:
            with self._errors(f"look for {key}"):
                self._s3.head_object(**self._at(key))
        except DataLost:
            return False
        return True

    def put(self, key: str, content: bytes) -> None:
        with self._errors(f"write {key}"):
            self._s3.put_object(**self._at(key), Body=content)

    def put_file(self, key: str, source: Path) -> None:
        with self._errors(f"write {key}"):
            self._s3.upload_file(**self._at(key), Filename=str(source), ExtraArgs=_LABEL, Config=_TRANSFERS)

    def swap(self, key: str, version: str | None, content: bytes) -> bool:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._errors(f"write {key}"):
            try:
                self._s3.put_object(**self._at(key), Body=content, **condition)
            except ClientError as error:
                if _code(error) not in _OVERTAKEN:
                    raise
                return False
        return True

    def delete(self, key: str) -> None:
        with self._errors(f"delete {key}"):
            self._s3.delete_object(**self._at(key))

    def list(self, prefix: str, after: str = "") -> Iterator[Listed]:
        request = {"Bucket": self._bucket, "Prefix": self._prefix + prefix, "MaxKeys": 128}
        if after:
            request["StartAfter"] = self._prefix + after
        while True:
            with self._errors(f"list {prefix}"):
                page = self._s3.list_objects_v2(**request)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # some stores list their folders
                    yield Listed(item["Key"].removeprefix(self._prefix), item["LastModified"].timestamp())
            if not page.get("IsTruncated"):
                return
            # The first page is small, since most callers want no more.
            request |= {"ContinuationToken": page["NextContinuationToken"], "MaxKeys": 1000}
