"""The warning that `prepare` has dropped most of a table's rows."""

from collections.abc import Mapping

_READ = "rows read"
_OTHER_LINKS = ("references rows read", "links made")


def heavy_losses(report: Mapping[str, int]) -> list[str]:
    """`report` counts `[TABLE ]rows read`, and each cause as `[TABLE rows ]dropped: CAUSE`."""
    warnings = []
    for table in (label.removesuffix(_READ) for label in report if label.endswith(_READ)):
        prefix = f"{table}rows dropped: " if table else "dropped: "
        causes = {label.removeprefix(prefix): n for label, n in report.items() if label.startswith(prefix)}
        read, dropped = report[table + _READ], sum(causes.values())
        if table == "train ":  # links from other sources are dropped under this name too
            read += sum(count for label, count in report.items() if label.startswith(_OTHER_LINKS))
        if 2 * dropped > read:
            cause = max(causes, key=causes.__getitem__)
            warnings.append(
                f"warning: {dropped:,} of the {read:,} {table}rows were dropped, "
                f"{causes[cause]:,} of them for this cause: {cause}"
            )
    return warnings
