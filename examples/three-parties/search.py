"""As root, in the lab: looks for each party's canary and key everywhere but in their own home.

The argument is the example's scratch folder. Files that an earlier search read are not read again.
"""

import os
import sys
import time
from pathlib import Path

from heldout_app.evaluator import dataset_checks
from heldout_app.home.home import Home
from heldout_simulate.lab import layout

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))
import canary

HOMES = layout.SHARED / "home"
# The file that holds each party's canary, and its line there.
CANARIES = {"provider": ("weights/weights.csv", 0), "evaluator": ("heldout.csv", 1)}


class Search(canary.Search):
    def __init__(self, secret):
        super().__init__(secret)
        self._plain = secret.encode()

    def finds(self, data, depth=4):
        """Only ciphertexts and images are large, and decoding those as text would take minutes."""
        if len(data) > 8 << 20:
            return self._plain in data
        return super().finds(data, depth)


def secrets_of(party):
    name, line = CANARIES[party]
    cells = (HOMES / party / name).read_text().splitlines()[line].split(",")[:24]
    home = Home(HOMES / party / ".heldout")
    [terms] = dataset_checks.own(home).values()
    # A broker keeps its keys encrypted, so the others are asked too.
    for other in {"operator", *CANARIES} - {party}:
        if Home(HOMES / other / ".heldout").broker.data_key(terms.digest):
            sys.exit(f"The {other}'s broker holds the {party}'s key.")
    return [",".join(cells), ", ".join(cells), home.broker.data_key(terms.digest)]


def shared_places(scratch):
    """The spool, Slurm's state and logs, the nodes' own folders, and the users' temporary files."""
    yield scratch
    yield from (p for p in layout.SHARED.iterdir() if p.name not in ("home", "software", "python"))
    for node in layout.NODES:
        root = Path("/proc", (layout.PIDS / f"{node}.pid").read_text().strip(), "root")
        yield from (root / name for name in ("tmp", "var/tmp", "dev/shm"))
        yield from (p for p in (root / "run").iterdir() if p.name != layout.SHARED.name)
    users = {home.stat().st_uid for home in HOMES.iterdir()}
    for folder in ("/tmp", "/var/tmp", "/dev/shm"):  # the login node shares these with the host
        yield from (Path(e.path) for e in os.scandir(folder) if _is_of(e, users))


def _is_of(entry, users):
    try:
        return entry.stat(follow_symlinks=False).st_uid in users
    except FileNotFoundError:
        return False


def main(scratch):
    stamp, began = scratch / "searched", time.time()
    since = float(stamp.read_text()) - 1 if stamp.exists() else 0
    for party in CANARIES:
        searches = [Search(secret) for secret in secrets_of(party)]
        if not searches[0].under(HOMES / party / Path(CANARIES[party][0]).parent):
            sys.exit(f"The search is broken: it does not find the {party}'s own copy.")
        places = [*shared_places(scratch), *(p for p in HOMES.iterdir() if p.name != party)]
        for search in searches:
            found = search.under(*places, since=since) + search.processes()
            found += [p for p in places if p.is_file() and search.finds(p.read_bytes())]
            if found:
                sys.exit(f"A secret of the {party}'s is outside their home: {found}")
    stamp.write_text(str(began))
    print("Searched for the weights, the data and both keys outside their homes: none found.")


main(Path(sys.argv[1]))
