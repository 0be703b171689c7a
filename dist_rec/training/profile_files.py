"""What a saved model holds of the users' profiles: cohorts and their lifts, and no cell of the file."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import torch

from dist_rec.data.profiles.cohorts import Cohorts
from dist_rec.data.profiles.measuring import measure_lifts
from dist_rec.data.views import TrainingData
from dist_rec.storage.storage import Location
from dist_rec.storage.tensors import write_tensors


def write_profiles(data: TrainingData, folder: Location) -> None:
    """As with the popular list, served lifts count all rows, and scored ones no held-out row."""
    profiles = data.profiles()
    cohorts, members = Cohorts.of(profiles)
    (folder / "cohorts.parquet").write_table(cohorts.table)
    users = pa.table({"user_id": profiles.ids, "cohorts": members.to_arrow(pa.int32())})
    has_rows = pc.is_in(profiles.ids, data.user_ids().cast(profiles.ids.type))
    (folder / "profiles.parquet").write_table(users.filter(pc.invert(has_rows)))
    uses = {"lifts": replace(data, last_split="test")} | ({} if data.is_refit else {"scored_lifts": data})
    for name, rows in uses.items():
        arrays = measure_lifts(rows).arrays
        write_tensors(folder / f"{name}.safetensors", {key: torch.tensor(one) for key, one in arrays.items()})
