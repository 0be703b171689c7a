"""How far a search has come. It hands out the trials and takes their results, wherever they run."""

from dist_rec.commands.train.tracking import Tracker
from dist_rec.commands.tune.grid import Grid, Ledger, ranked
from dist_rec.config import TuneConfig, shown
from dist_rec.core.console import say
from dist_rec.distributed.stopwatch import Stopwatch
from dist_rec.storage.storage import Location


class Search:
    """It starts from the RUN's ledger, so a trial that has begun and has no result is handed out again."""

    def __init__(self, config: TuneConfig, run: Location, grid: Grid, tracker: Tracker) -> None:
        self.grid = grid
        self.tracker = tracker
        self.ledger = Ledger(run)
        self.begun = self.ledger.entries()
        self.finished = [entry for entry in self.begun if "status" in entry]
        self.resume_unfinished()
        # The minutes are those of the whole search, so a command that is run again does not spend them twice.
        spent = max((entry.get("elapsed", 0) for entry in self.begun), default=0)
        self.clock = Stopwatch(spent, limit=60 * (config.minutes or float("inf")))

    @property
    def is_spent(self) -> bool:
        """Whether the budget allows no new trial. The first is always allowed."""
        return len(self.begun) >= self.grid.budget or (bool(self.begun) and self.clock.expired)

    @property
    def trials_left(self) -> int:
        return (len(self.begun) if self.is_spent else self.grid.budget) - len(self.finished)

    def next_trial(self) -> int | None:
        if self.to_resume:
            return self.to_resume.pop(0)
        if self.is_spent:
            return None
        number = len(self.begun)
        values = self.grid.next_point([entry["values"] for entry in self.begun], self.finished)
        self.begun.append({"trial": number, "values": values})
        self.ledger.write(self.begun[-1])
        return number

    def resume_unfinished(self) -> None:
        """Hand out again the trials that have no result. None may be running."""
        done = {entry["trial"] for entry in self.finished}
        self.to_resume = [entry["trial"] for entry in self.begun if entry["trial"] not in done]

    def ended(self, number: int) -> None:
        entry = self.ledger.read(number)
        if "status" not in entry:
            say(f"trial {number} crashed")
            return
        entry["elapsed"] = self.clock.seconds
        self.ledger.write(entry)
        self.finished.append(entry)
        self.tracker.trial(entry)
        outcome = f"valid {entry['goal']} {entry['score']:.4f}, " if "score" in entry else ""
        values = " ".join(f"{key}={shown(value)}" for key, value in entry["values"].items())
        say(f"[{len(self.finished)}/{self.grid.budget}] trial {number}: {outcome}{entry['status']}  {values}")
        for loser in ranked(self.finished)[1:]:  # only the leader's weights can still be needed
            (self.ledger.folder(loser["trial"]) / "checkpoints").delete()
