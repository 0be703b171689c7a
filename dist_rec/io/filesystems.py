"""The pyarrow filesystem behind a bucket's URL, set to retry throttled requests with backoff."""

import os
from functools import cache
from urllib.parse import urlencode, urlsplit

import pyarrow as pa
import pyarrow.fs as pafs

from dist_rec.errors import DistRecError, first_line

_S3_ATTEMPTS = 8  # the pauses between them are random and double, up to 20 seconds each
_GCS_RETRY_SECONDS = 90  # left alone, the client retries in silence for 15 minutes


def is_gcs(url: str) -> bool:
    return url.startswith(("gs://", "gcs://"))


@cache
def bucket_filesystem(bucket_url: str) -> tuple[pafs.FileSystem, str]:
    """The filesystem of `s3://BUCKET`, `gs://BUCKET` or the like, and the bucket's path in it."""
    try:
        filesystem, root = pafs.FileSystem.from_uri(
            _gcs_url(bucket_url) if is_gcs(bucket_url) else bucket_url
        )
    except (pa.ArrowException, OSError) as error:
        raise DistRecError(f"cannot open {bucket_url}: {first_line(error)}") from error
    if filesystem.type_name == "s3":
        # Only a URL finds the bucket's region and endpoint, and only the constructor takes a retry strategy.
        _, (options,) = filesystem.__reduce__()
        retries = pafs.AwsStandardS3RetryStrategy(max_attempts=_S3_ATTEMPTS)
        filesystem = pafs.S3FileSystem(**(options | {"retry_strategy": retries}))
    return filesystem, root.rstrip("/")


def _gcs_url(bucket_url: str) -> str:
    options: dict[str, object] = {"retry_limit_seconds": _GCS_RETRY_SECONDS}
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        address = urlsplit(emulator if "://" in emulator else f"http://{emulator}")
        options |= {"scheme": address.scheme, "endpoint_override": address.netloc}
        bucket_url = f"gs://anonymous@{urlsplit(bucket_url).hostname}"
    return f"{bucket_url}?{urlencode(options)}"
