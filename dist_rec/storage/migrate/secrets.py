"""Earlier releases wrote URLs into JSON files whole. Those keys have leaked, so they are not used."""

import re

_STORED_LOGIN = re.compile(rb'(?<=s3://)[^/:@?"\s]*:[^/"\s]*@')


def without_stored_keys(content: bytes) -> bytes:
    return _STORED_LOGIN.sub(b"", content) if b"s3://" in content else content
