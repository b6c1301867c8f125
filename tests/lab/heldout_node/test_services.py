"""Further models that only the harness can call, in the simulator and the lab."""

import pytest

from offer_rig import Offered
from rig import CLIENT, SERVE, predicate
from sandbox_rig import SERVICE_CLIENT, TOOLS, found, sandbox, service

JUDGE = "def reply(body): return body.upper()\n" + SERVE
# It looks for any listener but its own.
SEEKER = (
    """
import glob, json, os, socket
def reply(body):
    listening = [l.split()[1] for l in open("/proc/net/tcp") if l.split()[3] == "0A"]
    with socket.socket() as link:
        refused = link.connect_ex(("127.0.0.1", 8001))
    named = [name for name in os.environ if "SERVICE" in name] + glob.glob("/run/heldout/*")
    return json.dumps([len(listening), refused, named]).encode()
"""
    + SERVE
)
ASKS = """
import urllib.request
url = os.environ["HELDOUT_SERVICE_MY_JUDGE_URL"]
report(
    socket=ask("MY_JUDGE", b"one")[1].decode(),
    url=urllib.request.urlopen(url + "/predict", b"two").read().decode(),
    model=json.loads(call(b"")[1]),
)
"""


def test_only_the_harness_reaches_it_and_the_verdict_names_it(anywhere):
    services = {"My_judge": service(anywhere, JUDGE, port=8001, label="strict")}
    ran = anywhere.run(anywhere.plan(SEEKER, TOOLS + SERVICE_CLIENT + ASKS, services=services))
    assert found(anywhere, ran) == {"socket": "ONE", "url": "TWO", "model": [1, 111, []]}
    observed = predicate(ran.bundle, "request.json")["observed"]
    assert len({views[0]["uids"][0] for views in observed["processes"].values()}) == 5
    assert len({network["namespace"] for network in observed["networks"].values()}) == 3
    assert [p["result"] for p in observed["service_probes"]["service-my-judge"]] == ["refused"] * 4
    status, verdict = anywhere.verify(ran.bundle)
    assert status == 0 and verdict["programs"]["service-my-judge"]["label"] == "strict"
    assert verdict["programs"]["relay-my-judge"]["builtin"]
    assert (verdict["calls"]["sent"], verdict["service_calls"]["service-my-judge"]["sent"]) == (
        1,
        2,
    )
    assert "service" in [caution["id"] for caution in verdict["cautions"]]
    assert "POST /predict" in (anywhere.open(ran.bundle) / "logs/service-my-judge.log").read_text()


@pytest.mark.parametrize(
    ("program", "said", "release"),
    [
        ("raise SystemExit(3)", "the service-judge exited with status 3", None),
        ("def reply(body): os._exit(0)\n" + SERVE, "(service-judge)", 1),
    ],
    ids=["at its start", "on the last call"],
)
def test_a_service_that_dies_fails_the_run_and_is_named(simulated, program, said, release):
    harness = CLIENT + SERVICE_CLIENT + "score(float(ask('JUDGE', b'')[0] == 200))"
    services = {"judge": service(simulated, program), "other": service(simulated, JUDGE)}
    ran = simulated.run(simulated.plan(harness_program=harness, services=services))
    assert ran.ending == (3, "failed", "service-failed")
    verdict = simulated.verify(ran.bundle)[1]
    assert verdict["verified"] and said in verdict["message"] and verdict["release"] == release


def refusal(desk, plan):
    done = desk.heldout("check", plan)
    assert done.returncode == 2, done.stdout
    return " ".join(done.stderr.split())


def test_an_offered_judge_needs_both_owners_and_keeps_its_weights(simulated):
    harness = TOOLS + SERVICE_CLIENT + "report(said=ask('JUDGE', b'x')[1].decode())"
    image = str(simulated.image(harness))

    def plan(offered, sealed):
        services = {"judge": {"offer": str(offered.file)}}
        return simulated.plan(sealed=sealed, harness={"image": image}, services=services)

    willing = simulated.seal("--allow", "offered-service")
    assert "to be a service" in refusal(
        simulated, plan(Offered(simulated, harnesses=[image]), willing)
    )
    offered = Offered(simulated, harnesses=[image], as_service=True)
    assert "--allow offered-service" in refusal(simulated, plan(offered, simulated.seal()))
    ran = simulated.run(plan(offered, willing))
    assert found(simulated, ran) == {"said": '{"label": "pos"}'}
    opened = simulated.open(ran.bundle)
    everything = b"".join(path.read_bytes() for path in opened.rglob("*") if path.is_file())
    assert offered.weights_canary.encode() not in everything
    status, verdict = simulated.verify(ran.bundle)
    assert (status, verdict["offer"]["container"]) == (0, "service-judge")
    assert any("its provider could set the score" in c["detail"] for c in verdict["cautions"])


def test_an_offered_model_admits_only_the_containers_that_it_lists(simulated):
    harness = str(simulated.image(TOOLS + "report(said=sh(Sandbox(), 'ls /inputs/weights')[0])"))
    judge, tools = service(simulated, JUDGE), sandbox(simulated)
    own = {"harness": {"image": harness}, "metrics": {"accuracy": {"min": 0, "max": 1}}}
    strict = Offered(simulated, harnesses=[harness])
    assert "not list the sandbox" in refusal(simulated, strict.plan(**own, sandbox=tools))
    offered = Offered(simulated, harnesses=[harness], services=[judge["image"]], sandboxes=["any"])
    changed = {"judge": judge | {"env": {"A": "b"}}}
    assert "not list the service-judge" in refusal(simulated, offered.plan(**own, services=changed))
    ran = simulated.run(offered.plan(**own, services={"judge": judge}, sandbox=tools))
    assert found(simulated, ran) == {"said": 2}


def test_check_refuses_containers_that_cannot_fit(simulated):
    plan = simulated.plan(sandbox=sandbox(simulated, memory="1G"), resources={"memory": "2G"})
    assert "4 sandboxes may take 5" in refusal(simulated, plan)


def test_a_rehearsal_shows_a_services_log_and_gives_it_no_gpu(simulated):
    harness = CLIENT + SERVICE_CLIENT + "score(float(ask('JUDGE', b'x')[1] == b'X'))"
    further = {"services": {"judge": service(simulated, JUDGE, gpus=1)}, "resources": {"gpus": 1}}
    plan = simulated.plan(harness_program=harness, **further)
    (simulated.folder / "sample.txt").write_text("made up")
    done = simulated.heldout("rehearse", plan, "--data", "sample.txt")
    assert "accuracy = 1" in done.stdout and "--- service-judge.log ---" in done.stdout, done.stderr
