import pytest

import dist_rec
from tests import event_logs
from tests.helpers import SMALL_NEXT, run
from tests.recommend.order_log import NAMES, ORDERS


@pytest.fixture(scope="session")
def order_models(tmp_path_factory):
    """A loaded model of each way of scoring, trained on generated orders."""
    folder = tmp_path_factory.mktemp("orders")
    data = event_logs.write(folder / "orders.parquet", ORDERS)
    items = event_logs.write(folder / "items.parquet", event_logs.catalogue())
    run("prepare", f"data={data}", f"items={items}", "vectors=none", f"out={folder}/prepared")
    keys = {"tafa_next": ["epochs=1", "refit=false", *SMALL_NEXT], "wrmf": ["model.dim=8"]}
    for name in NAMES:
        run("train", name, f"data={folder}/prepared", f"out={folder / name}", *keys.get(name, ()))
    return {name: dist_rec.load(folder / name, device="cpu") for name in NAMES}
