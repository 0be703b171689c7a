"""Secrets in URLs: taking them out of what users give, and hiding them in what we say.

Settings, locations and manifests hold only URLs without secrets, so no code that prints or stores one
needs to take care. The keys of `s3://KEY:SECRET@bucket` are kept here, by bucket.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

from dist_rec.core.errors import URL_LOGIN, DistRecError, masked

_FOR_WORKERS = "DIST_REC_BUCKET_KEYS"
_USE_VARIABLES = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead"
# A secret may hold a `/` or an `@` that its owner did not escape. pathlib turns `://` into `:/`.
_S3_URL = re.compile(
    r"(?P<scheme>\bs3:/+)(?P<key>[^/:@?]*):(?P<secret>.*?)@(?P<bucket>[^/?@]*)(?=[/?]|$)",
    re.IGNORECASE | re.DOTALL,
)


class Keys(NamedTuple):
    access_key: str
    secret_key: str


def _passed_on() -> dict[str, Keys]:
    return {bucket: Keys(*keys) for bucket, keys in json.loads(os.environ.get(_FOR_WORKERS, "{}")).items()}


_keys = _passed_on()


def bucket_keys(bucket: str) -> Keys | None:
    """The keys that a URL gave for this S3 bucket. None means that the usual credentials apply."""
    return _keys.get(bucket)


def forget_keys() -> None:
    _keys.clear()


def take_secrets(*texts: str) -> list[str]:
    """Return the texts without the keys of their S3 URLs, which are kept. Any other secret is refused."""
    taken: dict[str, Keys] = {}
    cleaned = [_without_keys(text, taken) for text in texts]
    _keys.update(taken)
    return cleaned


def take_secrets_of(config: Any) -> None:
    """Apply `take_secrets` to every text key of a config, in place."""
    values = {entry.name: getattr(config, entry.name) for entry in fields(config)}
    texts = {key: value for key, value in values.items() if isinstance(value, str)}
    vars(config).update(zip(texts, take_secrets(*texts.values()), strict=True))
    for part in filter(is_dataclass, values.values()):
        take_secrets_of(part)


def _without_keys(text: str, taken: dict[str, Keys]) -> str:
    if url := _S3_URL.search(text):
        if "@" in text[url.end() :]:
            raise DistRecError(f"it is unclear at which @ the secret of an s3:// URL ends; {_USE_VARIABLES}")
        bucket = url["bucket"]
        keys = Keys(unquote(url["key"]), unquote(url["secret"]))
        if taken.setdefault(bucket, keys) != keys:
            raise DistRecError(f"two URLs give different keys for the bucket {bucket}; give one pair")
        text = text[: url.end("scheme")] + text[url.start("bucket") :]
    if ":/" in text and masked(text) != text:
        raise DistRecError(
            f"{text}: a password or signature in this URL cannot be used; give a plain path or URL, and set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, GOOGLE_APPLICATION_CREDENTIALS, or "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
        )
    return text


def split_login(url: str) -> tuple[str, tuple[str, str] | None]:
    """Return an HTTP URL without its `user:password@`, and those two if it had them."""
    if not (login := URL_LOGIN.search(url)):
        return url, None
    user, _, password = login["login"].partition(":")
    return url[: login.start("login")] + url[login.end() :], (unquote(user), unquote(password))


@contextmanager
def keys_for_child_processes() -> Iterator[None]:
    """Processes that start in the block inherit the keys, which so pass through no file and no log."""
    if not _keys:
        yield
        return
    os.environ[_FOR_WORKERS] = json.dumps(_keys)
    try:
        yield
    finally:
        del os.environ[_FOR_WORKERS]


def require_workers_have_keys() -> None:
    """Ray records whatever is sent to the workers of a cluster that is already running."""
    for bucket in _keys.keys() - _passed_on().keys():
        raise DistRecError(
            f"the keys in the URL of s3://{bucket} would end up in the Ray cluster's logs; give the nodes "
            f"a role, or on every node {_USE_VARIABLES}"
        )
