"""Offering a server a fixed rate of requests, whatever it answers. `server_load` uses this.

wrk waits for answers, and its timers are too slow for thousands of connections.
"""

import select
import socket
from collections import defaultdict
from contextlib import ExitStack
from itertools import cycle
from time import perf_counter

WARM_SECONDS = 2
HEAD = b"POST /v1/recommend HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"


def offer(
    port: int, bodies: list[bytes], rate: float, seconds: float, connections: int
) -> dict[str, list[float]]:
    """Return by status the latencies of the answers that came in `seconds`, after a time to warm up.

    A request that finds no free connection when it is due has the status `unsent`.
    """
    requests = cycle([HEAD + b"content-length: %d\r\n\r\n%s" % (len(body), body) for body in bodies])
    latencies = defaultdict(list)
    with ExitStack() as opened, select.epoll() as poll:
        free = [
            opened.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(connections)
        ]
        by_handle = {connection.fileno(): connection for connection in free}
        for connection in free:
            poll.register(connection, select.EPOLLIN)
        asked = {}
        received: dict[int, bytes] = defaultdict(bytes)
        due = perf_counter()
        start = due + WARM_SECONDS
        while (now := perf_counter()) < start + seconds:
            while due <= now:
                if free:
                    connection = free.pop()
                    connection.send(next(requests))
                    asked[connection.fileno()] = due
                elif now > start:
                    latencies["unsent"].append(0.0)
                due += 1 / rate
            for handle, _ in poll.poll(0.001):
                if not (piece := by_handle[handle].recv(2**16)):
                    raise ConnectionError("the server has closed a connection")
                received[handle] += piece
                if piece.endswith(b"}"):
                    status = received.pop(handle)[9:12].decode()
                    free.append(by_handle[handle])
                    if now > start:
                        latencies[status].append(perf_counter() - asked[handle])
    return latencies
