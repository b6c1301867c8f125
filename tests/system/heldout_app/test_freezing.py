"""Building a recipe: the sandbox, the store, and what is refused before anything runs."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w

from heldout import shipped, sif
from heldout.errors import InputError
from heldout_app.evaluator import plaintext_guard
from heldout_app.reproduce.image_build import (
    bases,
    build,
    inventory,
    mirrors,
    root,
    sandbox,
    source,
)
from heldout_images import images, tools
from rig import HELDOUT


class Bench:
    def __init__(self, folder):
        self.folder, self.home, self.source = folder, folder / "home", folder / "source"
        self.recipe, self.image = folder / "recipe.toml", folder / "image.sif"
        self.source.mkdir()
        (self.source / "code.py").write_text("print(1)\n")

    def write(self, script="true", **fields):
        (self.folder / "setup.sh").write_text(script)
        self.recipe.write_text(tomli_w.dumps({"source": "source", "setup": "setup.sh"} | fields))
        return self

    def build(self, **options):
        return build.build(self.home, self.recipe, self.image, **{"seconds": 600} | options)

    def said(self, script, **fields):
        """A set-up that fails at its end is quick, and keeps its output."""
        failure = self.write(f"{script}\nexit 9", **fields).build().failure
        assert failure.status == 9, failure.output
        return failure

    def command(self, *options, before=()):
        command = [*before, HELDOUT, "build", self.recipe, "-o", self.image, *options]
        env = os.environ | {"HELDOUT_HOME": str(self.home)}
        return subprocess.run(command, env=env, capture_output=True, text=True)

    def refuses(self, cause):
        with pytest.raises(InputError, match=cause):
            self.build()
        assert not self.image.exists()

    def note(self, name):
        return json.loads(sif.attachment(self.image, name, 1 << 24))

    def git(self, *arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return tools.call(["git", *who, *arguments], "run git", cwd=self.source).strip()

    def commit(self):
        for arguments in (["init"], ["add", "."], ["commit", "-m", "first"]):
            self.git(*arguments)
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def servers():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked += 1
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"a package")

    pair = [http.server.HTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in pair:
        server.asked = 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield pair
    for server in pair:
        server.shutdown()
        server.server_close()


def test_the_example_paper_is_reviewed_from_nothing():
    command = [sys.executable, shipped.EXAMPLES / "paper/review.py", "--without-packages"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "checked: a fresh home gets the same numbers" in done.stdout


def test_the_examples_script_refuses_unless_it_is_in_a_build(bench):
    script = (shipped.EXAMPLES / "paper/repository/setup.sh").read_text()
    (bench.source / "theirs.sh").write_text(script)
    lines = "env -u HELDOUT_BUILD sh theirs.sh || true; rm /.heldout/bin/sudo; sh theirs.sh || true"
    output = bench.said(f"{lines}; ls -d /usr/share/zoneinfo").output
    assert output.count("only through heldout build") == 2


def test_the_set_up_is_root_only_of_its_own_namespaces(bench, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "the-hosts-own")
    kinds = ("user", "mnt", "pid", "net", "ipc", "uts")
    marker = bench.folder / "marker"
    output = bench.said(f"""
        sudo -E id -u; cat /proc/self/uid_map
        test ! -e {bench.folder}; sudo mkdir -p {bench.folder}; sudo touch {marker}
        cd /proc/self/ns; readlink {" ".join(kinds)}; grep Seccomp: /proc/self/status; env
    """).output
    uid, inner, outer = output.split()[:3]
    assert (uid, inner) == ("0", "0")
    assert int(outer) >= 1000
    assert not marker.exists()
    for kind in kinds:
        assert f"{kind}:[" in output
        assert os.readlink(f"/proc/self/ns/{kind}") not in output
    assert "Seccomp:\t2" in output
    assert "the-hosts-own" not in output


def test_with_one_uid_a_change_of_owner_seems_to_work(bench, monkeypatch):
    first = sandbox.host_uids()[0]
    images.unpack(bases.trunk(installers=False), bench.folder / "root")
    # As an ordinary user has it, who owns the files already.
    tools.call(["chown", "-hR", f"{first}:0", bench.folder / "root"], "give the files away")
    monkeypatch.setattr(sandbox, "host_uids", lambda: (first, 1))
    program = ["/bin/sh", "-ec", "touch /file; chown 7:7 /file; stat -c %u /file"]
    assert sandbox.run(bench.folder / "root", program, seconds=60).output == b"0\n"


def test_a_lent_folder_is_read_only(bench):
    bench.source.chmod(0o777)
    images.unpack(bases.trunk(installers=False), bench.folder / "root")
    program = ["/bin/sh", "-c", "cat /lent/code.py; touch /lent/marker"]
    ended = sandbox.run(
        bench.folder / "root", program, seconds=60, lent={"/lent": str(bench.source)}
    )
    assert ended.output.startswith(b"print(1)\n")
    assert b"Read-only file system" in ended.output


def test_the_only_way_out_is_the_proxy_to_a_listed_server(bench, servers, monkeypatch):
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    listed, other = (f"127.0.0.1:{server.server_port}" for server in servers)
    script = f"""#!/usr/bin/python3
import socket, urllib.request
print(urllib.request.urlopen("http://{listed}/a").read())
print("direct", socket.socket().connect_ex(("127.0.0.1", {servers[0].server_port})))
urllib.request.urlopen("http://{other}/b")
"""
    done = bench.write(script, network=[listed]).command()
    assert done.returncode == 3
    assert f"not in the recipe's network: {other}" in done.stdout
    assert [server.asked for server in servers] == [1, 0]
    [kept] = (json.loads(path.read_text()) for path in bench.home.glob("images/failures/*"))
    assert kept["output"].startswith("b'a package'\ndirect 111\n")
    passed, refused = sorted(kept["network"]["requests"], key=lambda seen: seen["verdict"])
    assert passed["response"]["sha256"] == hashlib.sha256(b"a package").hexdigest()
    assert refused["destination"] == other


def test_a_build_whose_proxy_died_makes_no_image(bench, monkeypatch):
    class Dying(sandbox.Proxy):
        def variables(self):
            self.process.terminate()
            self.process.wait()
            return super().variables()

    monkeypatch.setattr(sandbox, "Proxy", Dying)
    with pytest.raises(InputError, match="proxy ended early"):
        bench.write().build()
    assert not list(bench.folder.rglob("*.sif"))


@pytest.mark.parametrize(
    "before",
    [
        ["unshare", "--map-root-user"],
        ["unshare", "--map-user=1000", "--map-group=1000"],
        ["setpriv", "--bounding-set=-setuid"],
    ],
)
def test_nothing_runs_where_root_cannot_be_given_up(bench, before):
    done = bench.write().command(before=before)
    assert done.returncode == 2
    assert "cannot isolate the build" in done.stderr
    assert not list(bench.folder.rglob("*.sif"))


def test_a_failure_is_kept_word_for_word(bench):
    done = bench.write("echo out; printf 'no libfoo\\033[2J\\n' >&2; exit 5").command("--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["outcome"], result["status"]) == (3, "failed", 5)
    kept = json.loads(Path(result["stored"]).read_text())
    assert kept["output"] == result["output"] == "out\nno libfoo\033[2J\n"
    assert not list(bench.folder.rglob("*.sif"))
    assert not list(bench.folder.rglob("usr"))


def test_an_endless_set_up_is_ended_with_all_that_it_started(bench):
    failure = bench.write("sleep 86399.25 & sleep 86399.25").build(seconds=1).failure
    assert failure.status is None
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            assert path.read_bytes() != b"sleep\x0086399.25\x00"


def test_output_is_bounded_and_keeps_its_end(bench):
    output = bench.said("echo first; head -c 3000000 /dev/zero; echo last").output
    assert (output[:6], output[-5:], len(output)) == ("first\n", "last\n", sandbox.LOG_BYTES)


def test_an_image_that_could_not_start_is_a_failure(bench):
    assert "cp: not found" in bench.write("rm /usr/bin/cp").build().failure.output


def test_the_image_says_what_went_in_and_the_store_is_checked(bench):
    outside = bench.folder / "outside"
    (outside / "heldout").mkdir(parents=True, mode=0o700)
    (outside / "heldout/secret").write_text("kept")
    script = f"""
        mkdir -m 700 /opt/bin; echo 'echo tool "$@"; cat code.py; touch new' >/opt/bin/tool
        chmod 4700 /opt/bin/tool; mkfifo /opt/pipe
        rm -r /home; ln -s {outside} /home
    """
    built = bench.write(script, path=["/opt/bin"], entry=["tool", "a b"]).build()
    assert (outside / "heldout/secret").read_text() == "kept"
    assert hashlib.sha256(bench.image.read_bytes()).hexdigest() == built.stored.stem
    run = [tools.apptainer(), "--quiet", "run", "--userns", "--containall", bench.image]
    assert tools.call(run, "run the image") == "tool a b\nprint(1)\n"
    run[2:3] = ["exec"]
    look = "stat -c %a /opt/bin /opt/bin/tool; ls /opt; test ! -e /.heldout"
    assert tools.call([*run, "sh", "-c", look], "run the image").split() == ["755", "755", "bin"]
    recipe = bench.note("recipe.json")
    assert recipe["script"] == script
    assert recipe["base"] == hashlib.sha256(images.base_trunk().read_bytes()).hexdigest()
    assert bench.note("network.json")["requests"] == []
    assert "bash" in {part["name"] for part in bench.note("inventory.cdx.json")["components"]}

    assert (bench.build().cached, built.cached) == (True, False)
    plaintext_guard.keep_out(bench.home, bench.image)
    plaintext_guard.remember(
        bench.home, "0" * 64, bench.source / "code.py", bench.folder / "x.sealed"
    )
    with pytest.raises(InputError, match="has since been sealed"):
        plaintext_guard.keep_out(bench.home, bench.image)
    (bench.home / "sources" / f"{'0' * 64}.json").unlink()
    bench.image.unlink()
    built.stored.chmod(0o600)
    with built.stored.open("ab") as file:
        file.write(b"!")
    bench.refuses("gone or changed")
    assert not bench.build(again=True).cached


def test_each_input_changes_the_key(bench):
    keys = [bench.said("").key, bench.said("").key, bench.said(":").key]
    keys.append(bench.said("", entry=["x"]).key)
    (bench.source / "code.py").write_text("print(2)\n")
    keys.append(bench.said("").key)
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4


def test_a_source_that_moved_on_is_refused(bench):
    bench.write(revision=bench.commit())
    (bench.source / "code.py").write_text("print(2)\n")
    bench.refuses("with changes .* but the recipe is for .* no changes")
    bench.commit()
    bench.refuses("is at revision")


def test_the_state_follows_content_and_runs_nothing_of_the_repositorys(bench):
    (bench.source / ".gitignore").write_text("ignored\n")
    (bench.source / ".gitattributes").write_text("* filter=mark\n")
    revision = bench.commit()
    for setting in ("core.fsmonitor", "filter.mark.clean"):
        bench.git("config", setting, f"touch {bench.folder}/marker")
    (bench.source / "ignored").write_text("x")
    assert source.state(bench.source) == (revision, None)
    code, seen = bench.source / "code.py", set()
    for change in (lambda: code.chmod(0o755), code.unlink, (bench.source / "new").touch):
        change()
        seen.add(source.state(bench.source).changes)
    assert len(seen - {None}) == 3
    assert not (bench.folder / "marker").exists()


def test_links_are_not_followed_and_what_is_left_out_is_absent(bench):
    for name in ("source/data", "source/was-a-folder", "outside"):
        (bench.folder / name).mkdir()
        (bench.folder / name / "items").write_text("private")
    bench.commit()
    root.remove(bench.source / "was-a-folder")
    (bench.source / "was-a-folder").symlink_to(bench.folder / "outside")
    (bench.source / "link").symlink_to(bench.folder / "outside/items")
    output = bench.said("find . -printf '%y %p\\n' | sort", exclude=["data"]).output
    assert output.splitlines() == ["d .", "f ./code.py", "l ./link", "l ./was-a-folder"]


def test_plaintext_and_the_home_stay_out(bench):
    (bench.source / "items.txt").write_text("private")
    bench.home.mkdir()
    plaintext_guard.remember(
        bench.home, "0" * 64, bench.source / "items.txt", bench.folder / "x.sealed"
    )
    bench.write().refuses("would carry the plaintext")
    bench.write(setup="source/items.txt", exclude=["items.txt"]).refuses("would carry")
    assert bench.said("ls", exclude=["items.txt"]).output == "code.py\n"
    bench.write(source=".", exclude=["source"]).refuses("is in the heldout home")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"setup": os.devnull}, "neither beside the recipe nor in the source"),
        ({"setup": "absent.sh"}, "cannot read the set-up script"),
        ({"source": "absent"}, "is not a folder"),
        ({"system": ["jq"]}, 'Add "@apt"'),
        ({"system": ["--option"]}, "system.0"),
        ({"network": ["example.org"]}, "HOST:PORT"),
        ({"exclude": ["../x"]}, "inside the source"),
        ({"path": ["bin"]}, "in full"),
        ({"netwrok": []}, "did you mean 'network'"),
    ],
)
def test_a_bad_recipe_is_refused(bench, fields, cause):
    bench.write(**fields).refuses(cause)


def test_mirrors_come_from_this_machine_and_hold_no_password(monkeypatch, tmp_path):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", "https://mirror.example:8443/simple")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "http://more.example/simple")
    assert mirrors.access(["@pip"]).allowed == ["mirror.example:8443", "more.example:80"]
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:hush@mirror.example/simple")
    with pytest.raises(InputError, match="needs a password") as refusal:
        mirrors.access(["@pip"])
    assert "hush" not in str(refusal.value)
    (tmp_path / "both.pem").write_text("PRIVATE KEY")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "both.pem"))
    with pytest.raises(InputError, match="holds a private key"):
        mirrors.access(["mirror.example:443"])


def test_the_inventory_reads_each_installers_records_and_no_link(tmp_path):
    records = {
        "root/var/lib/dpkg/status": "Package: jq\nStatus: install ok installed\nVersion: 1:1.6\n\n"
        "Package: gone\nStatus: deinstall ok config-files\nVersion: 1\n",
        "root/opt/lib/My_Lib-2.dist-info/METADATA": "Name: My_Lib\nVersion: 2\n\nName: prose\n",
        "root/opt/conda-meta/zlib.json": '{"name": "zlib", "version": "1.3"}',
        "root/opt/conda-meta/broken.json": "[",
        "outside/host-1.dist-info/METADATA": "Name: host\nVersion: 1\n",
    }
    for name, text in records.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "root/link").symlink_to(tmp_path / "outside")
    (tmp_path / "root/x.egg-info").symlink_to(tmp_path / "outside/host-1.dist-info/METADATA")
    found = [part["purl"] for part in inventory.of(tmp_path / "root")["components"]]
    assert found == ["pkg:conda/zlib@1.3", "pkg:deb/debian/jq@1%3A1.6", "pkg:pypi/my-lib@2"]
