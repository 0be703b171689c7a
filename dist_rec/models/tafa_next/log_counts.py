"""The parts of the feature store that logs and profiles add: habits, votes and lifts."""

from dist_rec.data.interactions.recency import Timeline
from dist_rec.data.profiles.measuring import measure_lifts
from dist_rec.models.tafa_next.counted_data import CountedData, Parts
from dist_rec.models.tafa_next.votes import measure_neighbours

_FINE_MARKS = 2048


def count_logs(data: CountedData, timeline: Timeline) -> Parts:
    spec = data.spec
    assert spec is not None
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
