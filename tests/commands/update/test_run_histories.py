"""Random sequences of commands on one run, against a plain model of the rows that it must serve."""

import random
import shutil

import pytest

from dist_rec.commands.main import main
from tests.helpers import write_csv
from tests.live_runs import GONE, ITEMS, log, pairs, served_pairs, traces

FIRST_DAYS = 8


def rows_of(day):
    return log(day, 1, users=12)


class Walk:
    """A version is the days of its training's file and the days that updates gave it."""

    def __init__(self, folder, seed):
        self.folder = folder
        self.run = folder / "run"
        self.rng = random.Random(seed)
        self.next_day = FIRST_DAYS
        self.exported = set(range(FIRST_DAYS))
        self.versions = [(self.exported, set())]
        self.waiting = set()
        self.erased = set()
        self.train()

    def file(self, days):
        path = self.folder / f"days-{min(days)}-{max(days)}-{len(days)}.csv"
        if not path.exists():
            write_csv(path, [row for day in sorted(days) for row in rows_of(day)])
        return path

    def train(self, *keys):
        data = self.file(self.exported)
        assert main(["train", "popular", f"data={data}", f"out={self.run}", "device=cpu", *keys]) == 0

    def update(self, *keys):
        assert main(["update", f"run={self.run}", "device=cpu", *keys]) == 0

    def publish(self, trained, updated):
        self.versions = [*self.versions, (trained, updated - trained)][-3:]

    def send(self, day):
        self.update(f"data={self.file({day})}")
        trained, updated = self.versions[-1]
        if not self.waiting | {day} <= trained | updated:
            self.publish(trained, updated | self.waiting | {day})
            self.waiting = set()

    def new_day(self):
        self.send(self.next_day)
        self.next_day += 1

    def resend(self):
        self.send(self.rng.randrange(self.next_day - 3, self.next_day))

    def go_back(self, discards=False):
        if len(self.versions) > 1:
            self.update("version=previous", f"discard_rows={discards}")
            left = self.versions.pop()[1]
            self.waiting = set() if discards else self.waiting | left

    def discard(self):
        self.go_back(discards=True)

    def erase(self):
        column, name = (
            ("user_id", GONE) if GONE not in self.erased else ("item_id", self.rng.choice(ITEMS[:8]))
        )
        request = write_csv(self.folder / "request.csv", [{column: name}])
        self.update(f"remove_{column[:4]}s={request}")
        if name not in self.erased:
            self.versions = self.versions[-1:]
        self.erased.add(name)

    def retrain(self):
        self.exported = set(range(self.rng.randint(max(self.exported) + 1, self.next_day)))
        seed = self.rng.randrange(10**6)
        self.train("replace=true", f"seed={seed}")
        self.publish(self.exported, self.versions[-1][1] | self.waiting)
        self.waiting = set()

    def clear_cache(self):
        shutil.rmtree(self.folder / "storage", ignore_errors=True)

    def move(self):
        self.run = self.run.rename(self.run.with_name(self.run.name + "x"))

    def step(self):
        changes = [self.new_day] * 3 + [self.go_back, self.retrain] * 2
        action = self.rng.choice(
            [*changes, self.resend, self.discard, self.erase, self.clear_cache, self.move]
        )
        print("step:", action.__name__)
        action()

    def check(self):
        days = set.union(*self.versions[-1])
        assert served_pairs(self.run) == pairs(*map(rows_of, days), without=self.erased)
        if GONE in self.erased:
            assert not traces(self.run, self.folder / "storage")


@pytest.mark.parametrize("seed", [0, 1])
def test_no_order_of_commands_loses_a_row_or_brings_back_an_erased_one(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_REC_STORAGE", str(tmp_path / "storage"))
    walk = Walk(tmp_path, seed)
    for _ in range(12):
        walk.step()
        walk.check()
