"""Adding rows to prepared data. Every user, item, word and type of event keeps its number.

The users whom the new rows touch go through the steps of `prepare` again, into a new segment. Their earlier
rows keep their splits, verdicts and sentence vectors, and no word vector is fitted again. The other users'
files are shared, and seldom read.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.catalogue.prepare.changes import with_grown_catalogue
from dist_rec.data.catalogue.prepare.entries import with_catalogue
from dist_rec.data.catalogue.prepare.sentences import with_catalogue_sentences
from dist_rec.data.interactions.histories import SPLITS
from dist_rec.data.interactions.prepare.joining import Changes, Delivery, Joined, join_rows
from dist_rec.data.interactions.prepare.reading import Read, read_files
from dist_rec.data.interactions.prepare.rewriting import plan_segment
from dist_rec.data.interactions.prepare.segmenting import take_over, untouched_texts
from dist_rec.data.interactions.prepare.shards import REVIEW_WORDS, WITH_WORDS, write_users
from dist_rec.data.interactions.prepare.user_index import share_user_index, with_user_index
from dist_rec.data.prepare.sources import RECIPE, finish_folder
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import Prepared
from dist_rec.data.profiles.prepare import with_profiles
from dist_rec.data.read.files import hive_values
from dist_rec.data.read.time_cells import UNIX
from dist_rec.data.text.sentences import sentence_cache
from dist_rec.storage.manifest import claim, digest
from dist_rec.storage.schemas import Segment
from dist_rec.storage.steps import Executor, Steps, ThisProcess, steps_towards
from dist_rec.storage.storage import Location

_OF_TEXTS = "typical_reviews", "typical_words", "sentence_dim"  # sizes that stay until all rows are counted


def add_rows(
    earlier: Prepared,
    files: Sequence[Location],
    out: Location,
    split: str = "train",
    catalogue: Sequence[Location] = (),
    executor: Executor | None = None,
    changes: Changes = Changes(),  # noqa: B008 - it is frozen
    profiles: Sequence[Location] = (),
) -> Prepared:
    """New prepared data at `out`, with the rows of `files` in `split`, read by the earlier settings.

    Copies of stored rows are passed over, so the same files given twice change nothing. Rows that look
    damaged raise an error. A user and item that are held out stay so. `year` and `k_core` drop no new row.
    The entries of `catalogue` and `profiles` join the earlier ones, or replace them.
    """
    if earlier.kind != "reviews":
        raise DistRecError(f"{earlier.folder} holds articles; rows can be added only to reviews")
    if out == earlier.folder:
        raise DistRecError(f"{out} is the data that rows are added to; give another folder")
    claim(out, "prepared")
    stamps = [[file.stamp() for file in table] for table in (files, catalogue, profiles)]
    settings = changes.reading and asdict(changes.reading), changes.validates_anew, changes.force
    key = digest([RECIPE, earlier.fingerprint, split, stamps, settings, changes.erasure_digests()])
    with steps_towards(out, key, executor or ThisProcess()) as steps:
        staging = Staging(steps.folder, DataOptions(**earlier.options), sentence_cache(), earlier)
        body = _write(steps, staging, earlier, files, catalogue, SPLITS[split], changes)
        reading = replace(staging, options=changes.reading or staging.options)
        if "catalogue" in earlier.manifest:
            body = with_grown_catalogue(steps, reading, earlier, catalogue, body)
        else:
            body = with_catalogue(steps, reading, "reviews", catalogue, body)
        body = with_catalogue_sentences(steps, staging, body)
        body = with_profiles(steps, reading, profiles, body, changes.erased, changes.force)
        head = {"kind": "reviews", "source": earlier.manifest["source"], "key": key}
        steps.publish(finish_folder(staging, head | body), out)
    return Prepared.open(out)


def _write(
    steps: Steps,
    staging: Staging,
    earlier: Prepared,
    files: Sequence[Location],
    catalogue: Sequence[Location],
    split: int,
    changes: Changes,
) -> dict[str, Any]:
    reading = _reading_options(earlier, changes.reading, staging.options)
    received = set(earlier.manifest["received"])
    digests = {file: digest([file.digest(), hive_values(file)]) for file in files}
    unseen = [file for file in files if digests[file] not in received]
    read = read_files(steps, replace(staging, options=reading), unseen or files)
    delivery = Delivery(read, reading, catalogue, is_resent=not unseen)
    options = replace(staging.options, events=reading.events)
    headers = read.headers.used | earlier.manifest["headers"]
    if "rating" in read.headers.used:
        options = replace(options, positive_above=read.options.positive_above)
    if read.options.date_format not in (None, UNIX):
        options = replace(options, date_format=read.options.date_format)
    staging = replace(staging, options=options)
    joined = Joined(
        *steps.once("adding rows", partial(join_rows, staging, earlier, delivery, split, changes))
    )
    plan = joined.found | plan_segment(steps, staging, earlier, joined, changes)
    body = _write_segment(steps, staging, earlier, read, joined, plan, changes.validates_anew)
    if joined.counts_all:
        body = with_user_index(steps, staging, body)
    else:
        body |= share_user_index(earlier, staging.result)
        body["sizes"] |= {name: getattr(earlier.sizes, name) for name in _OF_TEXTS}
        body["report"][WITH_WORDS] = earlier.manifest["report"][WITH_WORDS]
        del body["report"][REVIEW_WORDS]  # it is of this segment alone
    headers = {column: own for column, own in headers.items() if column not in plan["misfits"]}
    body |= {"options": asdict(options), "headers": headers, "notes": read.notes + plan["notes"]}
    body["received"] = sorted({*received, *digests.values(), *plan["received"]})
    # A model that trains on from its weights must read an earlier row as it did.
    body["sizes"]["mean_weight"] = earlier.sizes.mean_weight
    return body


def _write_segment(
    steps: Steps,
    staging: Staging,
    earlier: Prepared,
    read: Read,
    joined: Joined,
    plan: dict[str, Any],
    all_train: bool,
) -> dict[str, Any]:
    """Write the planned users, after the files of the segments that stay. Return the body of the manifest."""
    kept = joined.kept_segments
    rows = plan.pop("segment_rows")
    if not kept:
        return write_users(steps, staging, plan, read.text_chunks)
    untouched = untouched_texts(steps, staging, earlier, kept, all_train, joined.counts_all)
    body = write_users(steps, staging, plan, read.text_chunks, untouched)
    written = body["shards"]["users"]
    taken = take_over(steps, staging, earlier, kept, all_train, joined.counts_all)
    segments = taken.segments + ([Segment(files=len(written), rows=rows, all_train=False)] if written else [])
    return body | {
        "shards": {"users": taken.parts + written},
        "digests": [*taken.digests, *body["digests"], digest([segments, taken.index_digest])],
        "segments": segments,
    }


def _reading_options(earlier: Prepared, given: DataOptions | None, stored: DataOptions) -> DataOptions:
    """A few new rows could not confirm a guess at a header or a scale, so the earlier ones are given."""
    options = given or stored
    headers, columns = earlier.manifest["headers"], options.columns
    if not any(isinstance(place, int) for place in columns.values()):
        columns = {name: own for name, own in headers.items() if name != "split"} | columns
    columns = dict.fromkeys(earlier.manifest["misfits"]) | columns
    had_no_ratings = headers and "rating" not in headers
    threshold = None if had_no_ratings and not given else options.positive_above
    return replace(options, columns=columns, positive_above=threshold, split_by="random")
