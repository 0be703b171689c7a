"""The parts of the feature store that logs and profiles add: habits, votes and lifts."""

from typing import cast

from dist_rec.data.interactions.recency import Timeline
from dist_rec.models.lift_counts import ShownUsers, add_lifts, count_lifts
from dist_rec.models.tafa_next.counted_data import Change, CountedData, Parts
from dist_rec.models.tafa_next.votes import add_votes, count_votes
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location


def count_logs(data: CountedData, timeline: Timeline, folder: Location) -> Parts:
    parts: Parts = {}
    if data.spec.repeats:
        from dist_rec.models.tafa_next.habit_counts import count_habits  # it loads Numba

        parts["habits"] = count_habits(data, timeline.clock, folder / "habits")
        parts["votes"] = count_votes(data, timeline.clock, folder / "votes")
    if data.spec.profiles:
        parts["lifts"] = count_lifts(data, data.world, folder / "lifts")
    return parts


def add_logs(earlier: Parts, change: Change, timeline: Timeline, folder: Location) -> Parts:
    """The `timeline` has been advanced by the change."""
    data = change.after
    stored = cast(dict[str, StoredArrays], earlier)
    parts: Parts = {}
    if data.spec.repeats:
        from dist_rec.models.tafa_next.habit_counts import add_habits

        parts["habits"] = add_habits(stored["habits"], change, timeline.clock, folder / "habits")
        parts["votes"] = add_votes(stored["votes"], change, timeline.clock, folder / "votes")
    if data.spec.profiles:
        before, after = (ShownUsers(shown, shown.chosen) for shown in change)
        parts["lifts"] = add_lifts(stored["lifts"], before, after, data.world, folder / "lifts")
    return parts
