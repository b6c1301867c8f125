"""As root: looks for the evaluator's rows and data key in the operator's files."""

import base64
import sys
from pathlib import Path

from heldout_app.home.home import Home

evaluator, operator = map(Path, sys.argv[1:])
ours, theirs = Home(evaluator / ".heldout"), Home(operator / ".heldout")
[dataset] = theirs.plane.datasets.all()
key = ours.broker.data_key(dataset.terms).encode()
rows = (evaluator / "heldout.csv").read_bytes().splitlines()[1:]


def holders(folder, secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return len(files), [path for path in files if any(map(path.read_bytes().__contains__, secrets))]


if not holders(evaluator, rows)[1]:
    sys.exit("The search is broken: it does not find the evaluator's own copy.")
searched, found = holders(operator, [key, base64.b64encode(key), key.hex().encode(), *rows[::20]])
# A broker keeps its keys encrypted, so it is asked too.
if found or theirs.broker.data_key(dataset.terms):
    sys.exit(f"The operator holds the data or its key: {found or 'in its broker'}")
print(
    f"Searched {searched} files for rows and the key, and asked the operator's broker: none found."
)
