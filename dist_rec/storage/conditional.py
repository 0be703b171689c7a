"""Changing a small JSON file that other commands may be changing too.

pyarrow has no conditional write, so this goes through the stores' own clients. They find their credentials
as pyarrow does, and are imported only for a file on their store.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

from dist_rec.core.errors import Interrupted, first_line
from dist_rec.storage.filesystems import is_gcs
from dist_rec.storage.storage import Location

_ATTEMPTS = 20
_S3_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict")


def change_json(file: Location, change: Callable[[Any], Any]) -> Any:
    """Replace a file's content with `change(content)`, and return that. A missing file's content is None.

    If the file is replaced in between, `change` is called again. A client repeats a request whose answer
    was lost, so `change` may then meet its own result, and must return that as it is.
    """
    stored = _stored(file)
    for _ in range(_ATTEMPTS):
        content, stamp = stored.read()
        changed = change(content)
        if changed == content or stored.write_if_unchanged(changed, stamp):
            return changed
    raise Interrupted(f"other commands keep changing {file}; run this one again")


def read_whole_json(file: Location) -> Any:
    """The content of a file that `change_json` may be replacing at this moment, or None."""
    return _stored(file).read()[0]


class _Stored(Protocol):
    def read(self) -> tuple[Any, Any]:
        """Return the content, and a stamp that changes when the file is replaced."""

    def write_if_unchanged(self, content: Any, stamp: Any) -> bool: ...


def _stored(file: Location) -> _Stored:
    if is_gcs(file.uri):
        return _GcsObject(file)
    return _S3Object(file) if file.uri.startswith("s3://") else _LockedFile(file)


class _LockedFile:
    """On a disk, the commands that write to a run take turns under `lock_output`."""

    def __init__(self, file: Location) -> None:
        self.file = file

    def read(self) -> tuple[Any, Any]:
        return (self.file.read_json() if self.file.exists() else None), None

    def write_if_unchanged(self, content: Any, stamp: Any) -> bool:
        self.file.write_json(content)
        return True


class _S3Object:
    def __init__(self, file: Location) -> None:
        filesystem, path = file.resolve()
        options = filesystem.__reduce__()[1][0]
        names = "access_key", "secret_key", "session_token", "region", "scheme", "endpoint_override"
        bucket, _, key = path.partition("/")
        self.file = file
        self.client = _s3_client(*(options.get(name) or None for name in names))
        self.place = {"Bucket": bucket, "Key": key}

    def read(self) -> tuple[Any, Any]:
        with self._reported("read"):
            try:
                found = self.client.get_object(**self.place)
            except self.client.exceptions.NoSuchKey:
                return None, None
            return json.load(found["Body"]), found["ETag"]

    def write_if_unchanged(self, content: Any, stamp: Any) -> bool:
        condition = {"IfMatch": stamp} if stamp else {"IfNoneMatch": "*"}
        with self._reported("write"):
            try:
                self.client.put_object(**self.place, **condition, Body=_encoded(content))
            except self.client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] in _S3_CONFLICTS:
                    return False
                raise
        return True

    @contextmanager
    def _reported(self, verb: str) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError, ValueError) as error:
            raise Interrupted(f"cannot {verb} {self.file}: {first_line(error)}") from error


@cache
def _s3_client(
    key: str | None,
    secret: str | None,
    token: str | None,
    region: str | None,
    scheme: str | None,
    endpoint: str | None,
) -> Any:
    import boto3
    from botocore.config import Config

    if endpoint and "://" not in endpoint:
        endpoint = f"{scheme}://{endpoint}"
    # Not every store that speaks S3 knows the checksums that AWS's client adds by default.
    settings = Config(retries={"mode": "standard"}, request_checksum_calculation="when_required")
    return boto3.Session(key, secret, token, region).client("s3", endpoint_url=endpoint, config=settings)


class _GcsObject:
    def __init__(self, file: Location) -> None:
        filesystem, path = file.resolve()
        options = filesystem.__reduce__()[1][0]
        endpoint = options["endpoint_override"] and f"{options['scheme']}://{options['endpoint_override']}"
        bucket, _, self.key = path.partition("/")
        self.file = file
        with self._reported("open"):
            self.bucket = _gcs_client(options["anonymous"], endpoint or None).bucket(bucket)

    def read(self) -> tuple[Any, Any]:
        from google.api_core.exceptions import NotFound

        with self._reported("read"):
            for _ in range(_ATTEMPTS):
                if (blob := self.bucket.get_blob(self.key)) is None:
                    return None, 0  # as a condition, generation 0 means that there is no such object
                generation = blob.generation
                try:
                    return json.loads(blob.download_as_bytes(checksum=None)), generation
                except NotFound:  # that generation was replaced between the two requests
                    continue
        raise Interrupted(f"other commands keep changing {self.file}; run this one again")

    def write_if_unchanged(self, content: Any, stamp: Any) -> bool:
        from google.api_core.exceptions import PreconditionFailed

        with self._reported("write"):
            try:
                self.bucket.blob(self.key).upload_from_string(_encoded(content), if_generation_match=stamp)
            except PreconditionFailed:
                return False
        return True

    @contextmanager
    def _reported(self, verb: str) -> Iterator[None]:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError

        try:
            yield
        except (GoogleAPIError, GoogleAuthError, OSError, ValueError) as error:
            raise Interrupted(f"cannot {verb} {self.file}: {first_line(error)}") from error


@cache
def _gcs_client(is_anonymous: bool, endpoint: str | None) -> Any:
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.storage import Client

    credentials = AnonymousCredentials() if is_anonymous else None
    return Client(project=None, credentials=credentials, client_options={"api_endpoint": endpoint})


def _encoded(content: Any) -> bytes:
    return json.dumps(content, indent=2, allow_nan=False).encode() + b"\n"
