"""The provider's guide, with a real service, the simulator, and a small Docker image."""

import re
import shlex
import shutil
from contextlib import ExitStack

from checkout import CHECKOUT
from docker_images import Image, docker_layout, executable, tar
from evaluator_rig import User, World, running
from heldout.config import offerfile, planfile
from heldout_app.home.home import Home
from rig import ANY_HOST

GUIDE = (CHECKOUT / "docs/guides/provider.md").read_text()
TABLE = "text,label\ngood,pos\nbad,neg\n"
# BusyBox's server takes a POST only under /cgi-bin. The model answers with its weights.
PREDICT = rb"""#!/opt/busybox sh
/opt/busybox head -c "$CONTENT_LENGTH" >/dev/null
printf 'Content-Type: application/json\r\n\r\n'
/opt/busybox cat "$MODEL_DIR/answer.json"
"""


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.M | re.S)


def write_files(provider, evaluator):
    offer, plan, without_a_centre = blocks("toml")
    offer = offer.replace("EVALUATOR_KEY", Home(evaluator.home).key("evaluator").public.text)
    offer = offer.replace("/predict", "/cgi-bin/predict") + without_a_centre
    image = Image({"opt/srv/cgi-bin/predict": executable(PREDICT)}, Cmd=["serve"])
    (provider.folder / "model.tar").write_bytes(tar(docker_layout(image)))
    (provider.folder / "weights").mkdir()
    given = {"offer.toml": offer, "plan.toml": plan, "sample.csv": TABLE}
    for name, text in (given | {"weights/answer.json": '{"label": "pos"}'}).items():
        (provider.folder / name).write_text(text)
    signed = str(provider.folder / "acme.offer")
    (evaluator.folder / "plan.toml").write_text(plan.replace("offer.toml", signed))
    (evaluator.folder / "data.csv").write_text(TABLE + "fine,pos\nnice,pos\n")
    evaluator.says(0, "seal", "data.csv", "-o", "data.sealed", *ANY_HOST)


def test_its_commands_lead_from_a_docker_archive_to_a_verified_run(tmp_path):
    world, provider, said = World(tmp_path), User(tmp_path / "acme"), {}
    with world.served, world.carrying(), ExitStack() as broker:
        evaluator = world.evaluator(tmp_path / "tester")
        write_files(provider, evaluator)
        for line in "".join(blocks("sh")).splitlines():
            typed = line.replace("~/.heldout", str(provider.home))
            _, command, *words = shlex.split(typed, comments=True)
            if command == "broker":
                broker.enter_context(running(provider, command, *words, "--poll-seconds", "0.2"))
                continue
            if command == "join":
                real = {"https://plane.example.org": world.served.url, "SITE_KEY": world.site_key}
                real["CODE"] = world.served.invite("acme", "provider")
                words = [*(real.get(word, word) for word in words), "--ca", world.served.ca]
            if command == "restore":  # the machine is lost
                broker.close()
                shutil.copy(provider.home / "keys/storage.key", provider.folder)
                shutil.rmtree(provider.home)
            user = evaluator if line.endswith("# the evaluator") else provider
            said[command] = user.says(0, command, *words)
        assert "offer-revoked" in evaluator.says(2, "check", "plan.toml")
    assert "accuracy = 0.5" in said["rehearse"] and "arg serve" in said["rehearse"]
    assert "VERIFIED: run 1 succeeded\n  accuracy = 0.75" in said["verify"]
    assert "arg serve" in said["logs"]
    assert all("acme-small" in said[command] for command in ("approve", "verify", "audit"))


def test_its_table_has_every_key_and_no_other():
    keys = offerfile.OfferFile.model_fields.keys() - {"model", "terms"}
    keys |= {f"model.{name}" for name in planfile.Model.model_fields}
    keys |= {f"terms.{name}" for name in offerfile.Terms.model_fields}
    assert set(re.findall(r"^\| `([a-z_.]+)` \|", GUIDE, re.M)) == keys
