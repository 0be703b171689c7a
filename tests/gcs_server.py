"""The stand-in for GCS, made to honour `ifGenerationMatch` on uploads, which it ignores by itself.

It answers one request at a time, so the check and the write are one step, as they are on GCS. Each connection
has a thread, or a client that has connected and not yet sent its request would block all others.
"""

import sys
import threading
from http import HTTPStatus, server

from gcp_storage_emulator.__main__ import main
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import Router

unconditional_upload = objects._multipart_upload
unlocked_handle = Router.handle
turn = threading.Lock()


def handle(router, method):
    with turn:
        unlocked_handle(router, method)


def upload(request, response, storage):
    if wanted := request.query.get("ifGenerationMatch"):
        name = request.data["meta"].get("name") or request.query["name"][0]
        try:
            found = storage.get_file_obj(request.params["bucket_name"], name)
        except NotFound:
            found = {"generation": 0}
        if str(found["generation"]) != wanted[0]:
            response.status = HTTPStatus.PRECONDITION_FAILED
            return
    unconditional_upload(request, response, storage)


if __name__ == "__main__":
    objects._multipart_upload = upload
    Router.handle = handle
    server.HTTPServer = server.ThreadingHTTPServer
    main(sys.argv[1:])
