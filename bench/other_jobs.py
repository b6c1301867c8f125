"""What our prolog and epilog add to somebody else's job, on a lab node. Needs root."""

import json
import os
import subprocess
import sys
import tempfile

from measure import HELDOUT, row

TARGET_MS = 20
# Started as slurmd starts them: fork and exec, with few variables.
TIMER = """import json, subprocess, time
times = []
for job in range(1000, 1200):
    started = time.perf_counter()
    for hook in ("prolog", "epilog"):
        script = "/usr/local/lib/heldout/bin/" + hook
        subprocess.run(script, env={"SLURM_JOB_ID": str(job)}, check=True)
    times.append((time.perf_counter() - started) * 1000)
print(json.dumps(times))"""


def main() -> int:
    on_node = ["/run/lab/bin/on", "n1", "/run/lab/python/bin/python3", "-I", "-c", TIMER]
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"HELDOUT_HOME": home}
        output = subprocess.check_output([HELDOUT, "lab", "--", *on_node], env=environment)
    return 0 if row("prolog and epilog", json.loads(output), "ms", TARGET_MS) else 1


if __name__ == "__main__":
    sys.exit(main())
