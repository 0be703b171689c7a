"""A small generated order log, and what each of its users has bought and returned."""

from collections import defaultdict

from tests import event_logs

NAMES = ["popular", "rp3beta", "personal_top", "wrmf", "tafa_next"]
ORDERS = event_logs.orders(users=60)
ITEMS = [entry["item_id"] for entry in event_logs.catalogue()]
NEVER_SOLD = event_logs.PAGES[:2]
OWN = defaultdict(set)
RETURNED = defaultdict(set)
for row in ORDERS:
    (OWN if row["quantity"] > 0 else RETURNED)[row["user_id"]].add(row["item_id"])
EVERYONE = sorted(OWN)
RETURNERS = sorted(RETURNED)
