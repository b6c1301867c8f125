"""docker:// references, pulled from Debian's registry server on loopback."""

import json
import os
import re
import subprocess

import httpx
import pytest

from docker_images import OTHER, OURS, Image, digest, oci_layout, with_shell
from heldout import sif
from heldout.errors import InputError
from heldout_app.progress import silent
from heldout_images import tools
from heldout_images.docker import convert, registry
from rig import until


class Registry:
    def __init__(self, folder, host):
        self.folder, self.host = folder, host
        self.client = httpx.Client(base_url=f"http://{host}/v2/", trust_env=False)

    def push(self, name, tag, *images, **layer_fields):
        """Return the digest that the server gives the tag."""
        members = oci_layout(*images, as_one=len(images) > 1, **layer_fields)
        [top] = json.loads(members["index.json"])["manifests"]
        for data in (data for path, data in members.items() if path.startswith("blobs/")):
            if data.startswith(b'{"schemaVersion"'):
                called = tag if digest(data) == top["digest"] else digest(data)
                kind = {"Content-Type": json.loads(data)["mediaType"]}
                reply = self.client.put(f"{name}/manifests/{called}", content=data, headers=kind)
            else:
                place = self.client.post(f"{name}/blobs/uploads/").headers["Location"]
                reply = self.client.put(f"{place}&digest={digest(data)}", content=data)
            assert reply.status_code == 201, reply.text
        return reply.headers["Docker-Content-Digest"]

    def convert(self, name, folder):
        reference = registry.parse(f"docker://{self.host}/{name}")
        return convert.convert(reference, folder / "image.sif", silent).origin

    def stored(self, blob):
        [path] = self.folder.glob(f"docker/registry/v2/blobs/sha256/*/{blob[7:]}/data")
        return path


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    config = {"version": "0.1", "http": {"addr": "127.0.0.1:0"}, "validation": {"disabled": True}}
    config["storage"] = {"filesystem": {"rootdirectory": str(folder)}}
    (folder / "config.yml").write_text(json.dumps(config))
    command = [tools.program("docker-registry", "docker-registry"), "serve", folder / "config.yml"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            host = until(lambda: re.search(r"on (127[\d.:]+)", (folder / "log").read_text()))[1]
            running = Registry(folder, host)
            with running.client:
                yield running
        finally:
            server.kill()


def test_a_tag_is_resolved_to_a_digest_that_is_printed_and_recorded(served, simulated):
    image = Image(with_shell(), Cmd=["ours"])
    pushed = served.push("acme/m", "1", Image(architecture=OTHER), image)
    tag, pinned = (f"docker://{served.host}/acme/m{end}" for end in (":1", f"@{pushed}"))
    done = simulated.heldout("build", tag, "-o", "m.sif")
    assert done.stdout == f"Built m.sif from {pinned}, image ID {image.id}\n", done.stderr
    built = simulated.folder / "m.sif"
    origin = {"source": tag, "pulled": pinned, "image_id": image.id, "platform": f"linux/{OURS}"}
    assert json.loads(sif.attachment(built, "origin.json", 999)) == origin
    inspect = ["unshare", "--map-root-user", tools.apptainer(), "inspect", built]
    assert pinned in tools.call(inspect, "inspect")
    assert "arg ours" in tools.call([tools.apptainer(), "run", "--userns", built], "run")


def test_a_tag_that_moves_during_the_pull_changes_nothing(served, tmp_path, monkeypatch):
    first, later = (Image(with_shell(), {"which": name}) for name in (b"first", b"later"))
    pushed, call = served.push("moving", "latest", first), tools.call

    def and_then_move(*arguments, **options):
        result = call(*arguments, **options)
        served.push("moving", "latest", later)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(tools, "call", and_then_move)
        origin = served.convert("moving", tmp_path)
    assert (origin["pulled"].partition("@")[2], origin["image_id"]) == (pushed, first.id)
    assert served.convert("moving", tmp_path)["image_id"] == later.id
    assert served.convert(f"moving:latest@{pushed}", tmp_path)["image_id"] == first.id


def refused(served, name, folder, cause):
    with pytest.raises(InputError, match=cause):
        served.convert(name, folder)
    assert os.listdir(folder) == []


def test_a_missing_tag_is_named(served, tmp_path):
    refused(served, "absent:1", tmp_path, "(?s)cannot pull docker://.*/absent:1.*unknown")


def test_another_architecture_is_refused_before_its_layers_are_pulled(served, tmp_path):
    served.push("foreign", "1", Image(architecture=OTHER))
    refused(served, "foreign:1", tmp_path, f"is for linux/{OTHER} .*machine is linux/{OURS}")
    log = served.folder / "log"
    asked = until(lambda: re.findall(r"GET /v2/foreign/blobs/(\S+)", log.read_text()))
    assert set(asked) == {Image(architecture=OTHER).id}


def test_a_layer_is_not_fetched_from_another_address(served, tmp_path):
    served.push("elsewhere", "1", Image(), urls=[f"http://{served.host}/bait"])
    refused(served, "elsewhere:1", tmp_path, "at other addresses")


def test_a_manifest_that_is_not_the_pinned_one_is_refused(served, tmp_path):
    pushed = served.push("swapped", "1", Image(Cmd=["pinned"]))
    other = served.push("swapped", "2", Image(Cmd=["other"]))
    served.stored(pushed).write_bytes(served.stored(other).read_bytes())
    refused(served, f"swapped@{pushed}", tmp_path, "does not match")


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("127.0.0.1:5000/m", True),
        ("localhost/m", True),
        ("localhost", False),
        ("localhost.example.org/m", False),
        ("127.0.0.1.example.org/m", False),
        ("example.org/localhost", False),
    ],
)
def test_only_loopback_is_spared_tls(name, plain):
    assert registry.parse(f"docker://{name}").on_loopback == plain
