"""The HTTP server: one ASGI app over the Python API."""
