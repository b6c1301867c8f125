"""Slurm 24.11 takes a list of epilogs, and skips the rest after one fails."""

from no_key_rig import Bench
from rig import Lab, until

SITES_OWN = """
printf '#!/bin/sh\\n/bin/ls /run/heldout/runs >/run/lab/seen-by-site\\nexit 1\\n' >/run/lab/failing
chmod 755 /run/lab/failing
echo Epilog=/run/lab/failing >>/etc/slurm/slurm.conf
scontrol reconfigure
"""


def test_with_ours_first_a_failing_epilog_of_the_site_costs_the_run_nothing(tmp_path):
    with Lab(tmp_path / "home") as lab:
        lab.sh(SITES_OWN)
        until(lambda: "Epilog[1]" in lab.attempt("scontrol show config").stdout)
        bench = Bench(tmp_path, lab)
        ran = bench.run(bench.echo())
        assert (ran.ending, bench.verify(ran.bundle)[0]) == ((0, "succeeded", None), 0)
        assert ran.record["summary"]["wipe"]["clean"]
        node = ran.record["job"]["node"]
        until(lambda: lab.sh(f"sinfo --noheader --nodes={node} --format=%T") == "drained")
        assert lab.path("/run/lab/seen-by-site").read_text() == ""  # wiped before it ran
