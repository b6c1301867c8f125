"""Whole runs of images written from the contract, in the simulator and in the lab."""

import json

from digits_direct import direct_accuracy
from rig import CLIENT, SERVE, predicate


def test_the_demo_scores_what_the_model_scores_directly(anywhere):
    done = anywhere.heldout("demo", "--bundle", "demo.zip", "--json")
    assert done.returncode == 0, done.stderr
    status, verdict = anywhere.verify("demo.zip")
    assert (status, verdict["verified"], verdict["level"]) == (0, True, anywhere.level)
    assert verdict["metrics"] == json.loads(done.stdout)["metrics"]
    assert verdict["metrics"] == {"accuracy": round(direct_accuracy(), 4)}
    assert {check["status"] for check in verdict["checks"]} == {"passed"}
    assert verdict["site"]["kind"] == ("lab" if anywhere.lab else "simulator")
    assert ("SIMULATED" in str(verdict["not_established"])) == (not anywhere.lab)

    record = predicate(anywhere.folder / "demo.zip", "record.json")
    job, summary = record["job"], record["summary"]
    assert (job["state"], job["exit_code"], job["exclusive"]) == ("COMPLETED", "0:0", True)
    assert job["scheduler"] == ("slurm" if anywhere.lab else "simulator")
    assert summary["runtime"]["name"] == ("apptainer" if anywhere.lab else "namespaces")
    assert len({image["uid"] for image in summary["images"].values()}) == 3
    assert [probe["result"] for probe in summary["probes"]] == ["refused"] * 4
    assert summary["counts"]["sent"] == summary["counts"]["answered"] == 359
    assert summary["wipe"]["clean"]


def test_images_get_what_the_contract_promises(anywhere):
    own_folders = "import os\nfor d in ('/tmp', os.environ['HOME']): open(d + '/x', 'w').close()\n"
    model = own_folders + "def reply(body): return body.upper()\n" + SERVE
    harness = (
        own_folders
        + CLIENT
        + """
import sqlite3, ssl, subprocess
subprocess.run(["sh", "-c", "cp /app/run /out/copy"], check=True)
assert call(b"x", "/admin")[0] == 404
pathlib.Path("/out/reply").write_bytes(call(open("/data/items.txt", "rb").read())[1])
score(2 / 3)
"""
    )
    ran = anywhere.run(anywhere.plan(model, harness))
    assert ran.ending == (0, "succeeded", None)
    assert ran.result["metrics"] == {"accuracy": 0.6667}
    counts = ran.record["summary"]["counts"]
    assert (counts["sent"], counts["answered"], counts["refused"]) == (1, 1, 1)
    assert (anywhere.open(ran.bundle) / "out" / "reply").read_text() == "AN ITEM"
