"""The pyarrow filesystem behind a bucket's URL, set to retry throttled requests with backoff."""

import os
from functools import cache
from typing import Any
from urllib.parse import urlencode, urlsplit

import pyarrow as pa
import pyarrow.fs as pafs

from dist_rec.core.credentials import Keys, bucket_keys
from dist_rec.core.errors import DistRecError, first_line

_S3_ATTEMPTS = 8  # the pauses between them are random and double, up to 20 seconds each
_GCS_RETRY_SECONDS = 90  # left alone, the client retries in silence for 15 minutes


def is_gcs(url: str) -> bool:
    return url.startswith(("gs://", "gcs://"))


class _S3WithKeys(pafs.S3FileSystem):
    """Ray Train and Tune write their filesystem to files, so this one is pickled as its URL alone."""

    bucket_url: str

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _filesystem_of, (self.bucket_url,)


def _filesystem_of(bucket_url: str) -> pafs.FileSystem:
    return bucket_filesystem(bucket_url)[0]


def bucket_filesystem(bucket_url: str) -> tuple[pafs.FileSystem, str]:
    """The filesystem of `s3://BUCKET`, `gs://BUCKET` or the like, and the bucket's path in it."""
    return _opened_filesystem(bucket_url, bucket_keys(bucket_url.removeprefix("s3://").partition("?")[0]))


@cache
def _opened_filesystem(bucket_url: str, keys: Keys | None) -> tuple[pafs.FileSystem, str]:
    try:
        filesystem, root = pafs.FileSystem.from_uri(
            _gcs_url(bucket_url) if is_gcs(bucket_url) else bucket_url
        )
    except (pa.ArrowException, OSError) as error:
        raise DistRecError(f"cannot open {bucket_url}: {first_line(error)}") from error
    if filesystem.type_name == "s3":
        # Only a URL finds the bucket's region and endpoint, and only the constructor takes a retry strategy.
        _, (options,) = filesystem.__reduce__()
        options["retry_strategy"] = pafs.AwsStandardS3RetryStrategy(max_attempts=_S3_ATTEMPTS)
        if keys:
            filesystem = _S3WithKeys(**(options | keys._asdict()))
            filesystem.bucket_url = bucket_url
        else:
            filesystem = pafs.S3FileSystem(**options)
    return filesystem, root.rstrip("/")


def _gcs_url(bucket_url: str) -> str:
    options: dict[str, object] = {"retry_limit_seconds": _GCS_RETRY_SECONDS}
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        address = urlsplit(emulator if "://" in emulator else f"http://{emulator}")
        options |= {"scheme": address.scheme, "endpoint_override": address.netloc}
        bucket_url = f"gs://anonymous@{urlsplit(bucket_url).hostname}"
    return f"{bucket_url}?{urlencode(options)}"
