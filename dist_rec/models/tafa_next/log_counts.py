"""The parts of the feature store that logs and profiles add: habits, votes and lifts."""

from dist_rec.data.interactions.recency import Timeline
from dist_rec.data.profiles.measuring import measure_lifts
from dist_rec.models.tafa_next.counted_data import Change, CountedData, Parts
from dist_rec.models.tafa_next.votes import measure_neighbours
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.storage.storage import Location

_FINE_MARKS = 2048


def count_logs(data: CountedData, timeline: Timeline, folder: Location) -> Parts:
    world = data.world
    parts = _counted(CountedData.viewing(data, data.spec, data.before), timeline) if world.leads else {}
    return {
        name: write_arrays(folder / name, world, parts.get(name, {}))
        for name in world.from_first(list(parts))
    }


def add_logs(earlier: Parts, change: Change, timeline: Timeline, folder: Location) -> Parts:
    return count_logs(change.after, timeline, folder)


def _counted(data: CountedData, timeline: Timeline) -> Parts:
    spec = data.spec
    parts: Parts = {}
    if spec.repeats:
        from dist_rec.models.tafa_next.habits import measure_habits  # it loads Numba

        marks = timeline.clock.marks(_FINE_MARKS)
        for part, arrays in (
            ("habits", measure_habits(data, marks)),
            ("votes", measure_neighbours(data, marks)),
        ):
            parts[part] = {name.removeprefix(f"{part}."): array for name, array in arrays.items()}
    if spec.profiles:
        parts["lifts"] = measure_lifts(data).arrays
    return parts
