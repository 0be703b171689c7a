"""How a log's times are found and read."""

import random
import re
import shlex
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.prepare.reading import read_files
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.files import find_files
from dist_rec.data.read.time_cells import parse_times
from dist_rec.data.read.time_formats import Evidence
from dist_rec.data.read.workspace import workspace
from dist_rec.storage.scratch import read_scratch
from dist_rec.storage.steps import ThisProcess, steps_towards
from dist_rec.storage.storage import Location
from tests.helpers import write_csv

START = datetime(2024, 3, 1, tzinfo=UTC)
MOMENTS = sorted(START + timedelta(minutes=n) for n in random.Random(0).sample(range(50 * 1440), 60))
SECONDS = [moment.timestamp() for moment in MOMENTS]
DAYS = [second // 86_400 * 86_400 for second in SECONDS]


def written(form, hours=0, shift=lambda row: 0):
    zone = timezone(timedelta(hours=hours)) if isinstance(hours, int | float) else ZoneInfo(hours)
    moments = (moment + timedelta(hours=shift(row)) for row, moment in enumerate(MOMENTS))
    return [moment.astimezone(zone).strftime(form) for moment in moments]


def log(**columns):
    """Rows of six users and seven items, whose weights give their order."""
    rows = zip(*columns.values(), strict=True)
    return [
        {"user_id": f"u{n % 6}", "item_id": f"i{n % 7}", "weight": n + 1}
        | dict(zip(columns, row, strict=True))
        for n, row in enumerate(rows)
    ]


@pytest.fixture(scope="module")
def seconds():
    with workspace() as work:

        def call(cells, date_format=None):
            times = parse_times(work, pa.array(cells, pa.string()), date_format)
            found = times.under(*Evidence.of(times, lambda row: repr(cells[row])).settled(date_format))
            return [None if np.isnan(second) else second for second in found]

        yield call


@pytest.fixture
def read(tmp_path):
    """The first step of `prepare` alone. It gives a column, sorted by weight, and what was found."""

    def call(source, *keys, column="time"):
        if isinstance(source, list):
            source = write_csv(tmp_path / "a.csv", source)
        pairs = dict(key.split("=", 1) for key in keys)
        columns = {key[8:]: pairs.pop(key) for key in list(pairs) if key.startswith("columns.")}
        columns = {name: None if header == "null" else header for name, header in columns.items()}
        with steps_towards(
            Location.of(tmp_path / "out"), str(random.random()), ThisProcess(threads=1)
        ) as steps:
            staging = Staging(steps.folder, DataOptions(columns=columns, **pairs), steps.folder)
            found = read_files(steps, staging, find_files(Location.of(source)))
            rows = pa.concat_tables(read_scratch(staging.file("rows", number)) for number in found.chunks)
        return rows.sort_by("weight")[column].to_pylist(), found

    return call


def advised(call, *arguments):
    """The keys that a call's error gives."""
    with pytest.raises(DistRecError) as error:
        call(*arguments)
    keys = re.findall(r"'columns\.[^']+'|(?:columns\.\w+|date_format|decimal)=[^\s,]+", str(error.value))
    return [shlex.split(key)[0] for key in keys]


@pytest.mark.parametrize(
    ("form", "zone"),
    [
        ("%Y-%m-%d %H:%M:%S %z", -5),
        ("%Y-%m-%d %H:%M:%S.%f +05:30", 5.5),
        ("%Y-%m-%d %H:%M:%S.000 Z", 0),
        ("%Y-%m-%d %H:%M:%S UTC", 0),
        ("%Y-%m-%d %H:%M:%S %z UTC", 0),
        ("%Y-%m-%d %H:%M:%S,000", 0),
        ("%Y-%m-%dT%H:%M:%S%z[Europe/Paris]", "Europe/Paris"),
        ("%Y-%m-%d %H:%M:%S %Z", "Europe/London"),
        ("%Y-%m-%d %I:%M:%S %p US/Eastern", "America/New_York"),
        ("%Y.%m.%d %H:%M", 0),
        ("%Y年%m月%d日 %H:%M", 0),
        ("%Y%m%d%H%M%S", 0),
        ("%Y%m%d%H%M%S.0", 0),
        ("%Y%m%d%H%M%S000", 0),
        ("%Y%m%d%H%M", 0),
        ("%Y%m%dT%H%M%SZ", 0),
        ("%Y%m%d %H:%M:%S", 0),
        ("%d.%m.%Y %H:%M", 0),
        ("%d-%m-%y %H:%M", 0),
        ("%y/%m/%d %H:%M", 0),
        ("%H:%M %d/%m/%Y", 0),
        ("%m/%d/%y %H:%M", 0),
        ("%m/%d/%Y, %I:%M:%S\u202f%p", 0),
        ("%m/%d/%Y %I:%M%p", 0),
        ("%b %d, %Y %I:%M:%S %p %Z", "America/Los_Angeles"),
        ("%A, %B %dth, %Y at %I:%M %p", 0),
        ("%d %B %Y %H:%M GMT+2", 2),
        ("%d-%b-%y %I.%M.%S.000000 %p", 0),
        ("%d%b%Y:%H:%M:%S", 0),
        ("%d/%b/%Y:%H:%M:%S %z", 1),
        ("%a, %d %b %Y %H:%M:%S GMT", 0),
        ("%a %b %d %H:%M:%S %z %Y", -7),
        ("%a %b %d %H:%M:%S %Y", 0),
        ("%a %b %d %Y %H:%M:%S GMT%z (Mitteleuropäische Zeit)", 1),
    ],
)
def test_times_are_read_as_tools_write_them(seconds, form, zone):
    assert seconds(written(form, zone)) == SECONDS


def test_one_column_may_mix_zones_and_forms(seconds):
    forms = [written("%Y-%m-%d %H:%M:%SZ"), written("%Y-%m-%d %H:%M:%S %z", -5), written("%d/%m/%Y %H:%M")]
    forms += [[f"{second * unit:.0f}" for second in SECONDS] for unit in (1, 10**3, 10**6, 10**9)]
    assert seconds([forms[row % len(forms)][row] for row in range(60)]) == pytest.approx(SECONDS, abs=1e-3)


def test_numbers_are_dates_only_if_the_column_shows_it(seconds):
    assert seconds(written("%Y%m%d")) == DAYS
    assert seconds([str(second / 86_400 + 25_569) for second in SECONDS]) == SECONDS
    for numbers in (
        range(1, 60_000, 997),
        range(20_240_001, 20_250_000, 97),
        range(2 * 10**9, 21 * 10**8, 999_983),
    ):
        assert seconds(list(map(str, numbers))) == list(numbers)
    assert seconds(["45352", "20240301"], "unix") == [45_352, 20_240_301]


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M", "%Y%m%d%H%M"])
def test_a_cell_that_stands_for_no_time_is_missing(seconds, form):
    blanks = [
        "0000-00-00 00:00:00",
        "00/00/0000",
        "0001-01-01T00:00:00Z",
        "NaT",
        "Invalid Date",
        "#N/A",
        " ",
        None,
    ]
    assert seconds(written(form) + blanks) == SECONDS + [None] * len(blanks)


@pytest.mark.parametrize(
    ("form", "cell"),
    [
        ("%Y-%m-%d", "2024-02-30"),
        ("%d/%m/%y", "31/02/24"),
        ("%d/%m/%Y", "03/25/2024"),
        ("%Y%m%d", "20241301"),
    ],
)
def test_another_bad_cell_stops_the_command_and_is_named(read, form, cell):
    with pytest.raises(DistRecError, match=f"a.csv, data row 61: timestamp '{cell}'"):
        read(log(ordered_at=[*written(form), cell]))


def test_dates_that_fit_two_orders_stop_with_a_key_for_each(read):
    rows = log(date=["01/02/2024 08:00", "03/02/2024 08:00"])
    readings = [read(rows, key)[0][0] for key in advised(read, rows)]
    assert readings == [datetime(2024, *day, 8, tzinfo=UTC).timestamp() for day in [(2, 1), (1, 2)]]


def test_the_last_file_settles_the_order_of_the_first(read, tmp_path, monkeypatch):
    monkeypatch.setattr("dist_rec.data.read.files._GROUP_BYTES", 1)
    rows = log(date=written("%m/%d/%Y %H:%M"))
    (tmp_path / "rows").mkdir()
    write_csv(tmp_path / "rows/1.csv", rows[:3])
    write_csv(tmp_path / "rows/2.csv", rows[3:])
    times, found = read(tmp_path / "rows")
    assert times == SECONDS and found.options.date_format == "%m/%d/%Y"


ISO = written("%Y-%m-%d %H:%M:%S")
UNIX = [int(second) for second in SECONDS]
SHIPPED = written("%Y-%m-%d %H:%M:%S", shift=lambda row: 30 + 7 * (row % 11))
BY_USER = [f"19{70 + row % 6}-05-17" for row in range(60)]
BY_ITEM = [f"20{10 + row % 7}-05-17 10:00:00" for row in range(60)]


@pytest.mark.parametrize(
    "columns",
    [
        {"Bestellt": written("%d.%m.%Y %H:%M")},
        {"event_timestamp": [second * 10**6 for second in UNIX], "event_date": written("%Y%m%d", -8)},
        {"phone": [1_700_000_000 + row * 7919 for row in range(60)], "when": UNIX},
        {"Geburtstag": BY_USER, "in_stock": BY_ITEM, "placed": ISO},
        {"created_at": BY_ITEM, "ordered_at": ISO},
        {"placed_gmt": ISO, "placed": written("%Y-%m-%d %H:%M:%S", "Europe/Berlin")},
        {"exported": ["2024-06-01 10:00:00"] * 60, "refunded": SHIPPED[:9] + [""] * 51, "placed": ISO},
        {"Paid at": SHIPPED, "Created at": ISO},
        {"date": written("%Y-%m-%d"), "event_time": ISO},
        {"date": written("%Y-%m-%d", -5), "shipped": SHIPPED, "logged": ISO},
        {"Date": written("%d/%m/%Y"), "Time": written("%I:%M %p")},
        {
            "Order Date": written("%Y-%m-%d 00:00:00"),
            "Ship Time": ["09:00"] * 60,
            "Order Time": written("%H:%M"),
        },
        {"date": written("%Y%m%d"), "time": written("1899-12-31 %H:%M:%S")},
        {"time": range(60), "time_of_day": ["morning"] * 60, "placed": ISO},
    ],
    ids=" ".join,
)
def test_the_time_is_found_under_any_header(read, columns):
    assert read(log(**columns))[0] == SECONDS


@pytest.mark.parametrize("columns", [{"born": BY_USER}, {"since": BY_ITEM}, {"phone": UNIX}], ids=" ".join)
def test_what_belongs_to_a_user_or_an_item_is_no_time(read, columns):
    assert read(log(**columns))[0] == [None] * 60


def test_a_duration_is_no_time_of_day(read):
    assert read(log(date=written("%Y-%m-%d"), watch_time=written("%M:%S")))[0] == DAYS


def test_an_order_of_each_customer_keeps_its_date(read):
    rows = log(
        **{"user_id": [row // 3 for row in range(60)], "Order Date": [ISO[row // 3] for row in range(60)]}
    )
    assert read(rows)[0] == [SECONDS[row // 3] for row in range(60)]


def test_several_columns_of_dates_stop_with_a_key_for_each(read):
    rows = log(**{"Order Date": ISO, "Ship Date": SHIPPED})
    ordered, shipped, neither = (read(rows, key)[0] for key in advised(read, rows))
    assert ordered == SECONDS and shipped[0] == SECONDS[0] + 30 * 3600 and neither == [None] * 60


def test_dates_in_an_unknown_form_are_not_dropped(read):
    with pytest.raises(DistRecError, match=r"timestamp '1\. März 2024' is not a time"):
        read(log(Bestelldatum=["1. März 2024", "2. März 2024"]))


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.5", "1,250.5", "2,000,000"], [1.5, 1250.5, 2e6]),
        (["2,5", "1.250,5", "1 300,5", "1'400"], [2.5, 1250.5, 1300.5, 1400]),
        (["1.5", "1,200"], [1.5, 1200]),
        (["1,200", "2,5", "1.300"], [1.2, 2.5, 1300]),
        (["1.200", "3"], [1.2, 3]),
    ],
)
def test_the_numbers_settle_their_separators(read, cells, numbers):
    assert read(log(weight=cells), column="weight")[0] == numbers


def test_a_separator_that_nothing_settles_stops_with_a_key_for_each(read):
    rows = log(weight=["1", "1,200"])
    assert [read(rows, key, column="weight")[0][1] for key in advised(read, rows)] == [1200, 1.2]


def test_ids_that_a_spreadsheet_shortened_are_refused(read):
    assert read(log(item_id=["1e+05", "1E+05"]), column="item_id")[0] == ["1e+05", "1E+05"]
    with pytest.raises(DistRecError, match=r"data row 2: item_id '4.00639E\+12' has lost digits"):
        read(log(item_id=["4006381333931", "4.00639E+12"]))
