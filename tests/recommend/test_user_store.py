"""Threads share a block of users."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dist_rec.data.interactions.histories import Histories
from dist_rec.recommend.user_store import UserStore
from tests.helpers import prepared_users


def test_threads_that_ask_at_once_encode_the_users_once(prepared):
    calls = []

    def encode(users):
        calls.append(len(users))
        time.sleep(0.05)
        return np.ones((len(users), 2))

    users = UserStore(Histories.from_table(prepared_users(prepared)), encode)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda _: users.vectors, range(4)))
    assert calls == [len(users)]
    assert all(vectors is found[0] for vectors in found)
