"""Both transports and the spool's blobs. `Ssh` talks to the lab's real sshd."""

import os
import shlex
import shutil
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

import pydantic
import pytest

from heldout.encoding import sha256
from heldout.errors import InputError
from heldout_control.site import Site, SlurmSettings
from heldout_control.storage.file_store import upload
from heldout_control.transport.base import Local, SpoolBlobs
from heldout_control.transport.ssh import Ssh
from rig import Lab, until

DATA = bytes(range(256)) * 20
DIGEST = sha256(DATA)
# The account's login shell: it chatters, reads its input, and would change Slurm's output.
NOISY = """#!/bin/sh
echo Welcome; printf 'no newline'; echo 'quota exceeded: No such file or directory' >&2
timeout 0.1 cat; umask 077; export SQUEUE_FORMAT=x
exec /bin/bash "$@"
"""


@pytest.fixture(scope="module")
def centre(tmp_path_factory):
    """A lab, and on PATH an `ssh` that is the operator's own there."""
    folder = tmp_path_factory.mktemp("centre")
    with Lab(folder / "home") as lab, pytest.MonkeyPatch.context() as patch:
        lab.path("/run/lab/bin/noisy").write_text(NOISY)
        lab.sh("""/run/lab/bin/parties; chmod 755 /run/lab/bin/noisy
            sed -i '/^heldout-job:/s,/bin/sh,/run/lab/bin/noisy,' /etc/passwd""")
        enter = shlex.join([*lab.enter, "/run/lab/bin/as", "operator", "ssh"])
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {enter} "$@"\n')
        (folder / "ssh").chmod(0o755)
        patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        lab.ssh = Ssh("centre")
        yield lab


class Place:
    """A spool with an awkward name, as `path` for the transport and as `seen` for the test."""

    def __init__(self, transport, path, seen):
        self.transport, self.path, self.seen = transport, PurePosixPath(path), seen
        self.blobs = SpoolBlobs(transport, self.path)

    def send(self, blobs=None):
        upload(blobs or self.blobs, DIGEST, lambda write: write(DATA))

    @property
    def stored(self):
        return {path.name: path.read_bytes() for path in (self.seen / "blobs").iterdir()}


@pytest.fixture(params=["local", "ssh"])
def place(request, tmp_path):
    name = "a 'b' \"c\" $(id) `id` *\n-d\\"
    before = os.umask(0o077)
    if request.param == "local":
        yield Place(Local(), tmp_path / name, tmp_path / name)
    else:
        lab = request.getfixturevalue("centre")
        path = f"/run/lab/spool/{tmp_path.name}/{name}"
        yield Place(lab.ssh, path, lab.path(path))
    os.umask(before)


def test_files_go_to_and_fro_and_all_may_read_them(place):
    transport, path, data = place.transport, place.path / "runs/x y", os.urandom(5 << 20)
    assert transport.sizes(path.parent) == {}
    transport.put(path, b"old")
    transport.put(path, data)
    transport.put(path.with_name("empty"), b"")
    assert transport.sizes(path.parent) == {"x y": len(data), "empty": 0}
    assert transport.sizes(path.parent, "x ") == {"x y": len(data)}
    assert transport.read(path, 3, 4 << 20) == data[3 : 3 + (4 << 20)]
    assert transport.read(path, len(data) - 1, 9) == data[-1:]
    assert transport.digest(path) == sha256(data)
    made = [place.seen, *place.seen.rglob("*")]
    modes = {(found.is_dir(), stat.S_IMODE(found.stat().st_mode)) for found in made}
    assert modes == {(True, 0o755), (False, 0o644)}
    transport.remove(path.parent)
    with pytest.raises(FileNotFoundError):
        transport.read(path, 0, 1)


def modes(folder):
    return [oct(stat.S_IMODE(path.stat().st_mode))[2:] for path in (folder, *folder.iterdir())]


def test_images_and_weights_are_closed_to_others_from_their_first_byte(place):
    place.blobs.append(DIGEST, 0, DATA[:9])
    assert modes(place.seen / "blobs") == ["700", "600"]
    place.send()
    assert modes(place.seen / "blobs") == ["700", "600"]
    assert modes(place.seen)[0] == "755"
    (place.seen / "blobs").chmod(0o755)  # as the first release left it
    assert SpoolBlobs(place.transport, place.path).held(DIGEST).whole
    assert modes(place.seen / "blobs")[0] == "700"


def test_no_mode_is_changed_through_a_link(place):
    place.transport.put(place.path / "elsewhere/file", b"")
    (place.seen / "elsewhere/file").unlink()
    (place.seen / "blobs").symlink_to("elsewhere")
    place.send()
    assert modes(place.seen / "elsewhere") == ["755", "600"]


@pytest.mark.parametrize("way", ["local", "ssh"])
@pytest.mark.parametrize(
    ("owner", "mode", "readers"),
    [
        ("heldout-job:auditor", "755", []),
        ("heldout-job:auditor", "775", ["auditor"]),
        ("auditor:heldout-job", "770", ["auditor"]),
        ("root:heldout-job", "2775", []),
        ("root:heldout-job", "775", None),
    ],
)
def test_only_accounts_that_may_add_files_can_read_them(centre, way, owner, mode, readers):
    """The submitting account sends. With no `readers`, the file could not be kept from others."""
    spool = centre.sh("mktemp -d -p /run/lab/spool")
    centre.sh(f"cd {spool}; chmod 755 .; mkdir blobs; chown {owner} blobs; chmod {mode} blobs")
    program = f"""import pathlib
from heldout_control.storage.file_store import upload
from heldout_control.transport.base import Local, SpoolBlobs
blobs = SpoolBlobs(Local("heldout-job"), pathlib.PurePosixPath("{spool}"))
upload(blobs, "{DIGEST}", lambda write: write({DATA!r}))"""
    said = ""
    try:
        if way == "ssh":
            Place(centre.ssh, spool, None).send()
        else:
            said = centre.attempt(shlex.join([sys.executable, "-c", program])).stderr
    except PermissionError as error:
        said = str(error)
    if readers is None:
        assert ("chmod o-rwx" in said, centre.sh(f"ls {spool}/blobs")) == (True, "")
        return
    read = f"head -c1 {spool}/blobs/{DIGEST}"
    users = ("heldout-job", "auditor", "other")
    able = [user for user in users if centre.attempt(read, user=user).returncode == 0]
    assert (said, able) == ("", ["heldout-job", *readers])


def test_a_command_gets_its_words_and_its_input_and_no_stray_variables(place, monkeypatch):
    monkeypatch.setenv("SQUEUE_FORMAT", "x")
    script = 'printf "%s|" "$@" "$SQUEUE_FORMAT"; cat; printf oops >&2; exit 3'
    words = ["", "a  b", "'\"$(id)`id`;*\n\\", "é"]
    done = place.transport.run(["sh", "-c", script, "sh", *words], "in\n'put'\n")
    assert done.stdout == "|".join([*words, "", "in\n'put'\n"])
    assert (done.returncode, done.stderr) == (3, "oops")


def test_a_transfer_resumes_and_a_wrong_one_is_dropped(place):
    place.blobs.append(DIGEST, 0, b"wrong")
    with pytest.raises(InputError, match="changed on its way"):
        place.send()
    assert place.stored == {}
    with pytest.raises(InputError, match="gone from the spool"):
        place.blobs.append(DIGEST, 5, b"after a hole")
    place.blobs.append(DIGEST, 0, DATA[:100])
    assert place.blobs.held(DIGEST).size == 100
    place.send()
    assert place.stored == {DIGEST: DATA}


@pytest.mark.parametrize("sender", ["", "another"])
def test_a_sender_who_is_overtaken_ends_well(place, sender):
    place.blobs.append(DIGEST, 0, b"spoilt" if sender else DATA[:6])
    place.send(SpoolBlobs(place.transport, place.path, sender))
    place.blobs.append(DIGEST, 6, DATA[6:])
    place.blobs.commit(DIGEST)
    assert place.stored == {DIGEST: DATA}


def test_racing_senders_all_succeed(place):
    senders = [SpoolBlobs(place.transport, place.path, name) for name in "aabb"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(place.send, senders))
    assert place.stored == {DIGEST: DATA}


@pytest.mark.parametrize("trap", ["symlink", "hard link", "fifo", "folder"])
def test_traps_in_the_spool_reach_no_other_file_and_block_nothing(place, trap):
    place.transport.put(place.path / "victim", DATA[:10])
    place.blobs.append(DIGEST, 0, b"x")
    victim, [partial] = place.seen / "victim", (place.seen / "blobs").iterdir()
    partial.unlink()
    if trap == "hard link":
        partial.hardlink_to(victim)
        with pytest.raises(InputError, match="Send it again"):
            place.send()
    else:
        make = {"symlink": lambda p: p.symlink_to("../victim"), "fifo": os.mkfifo}
        for path in (partial, partial.with_name(DIGEST)):
            make.get(trap, os.mkdir)(path)
            os.lchown(path, victim.stat().st_uid, -1)
        with pytest.raises(OSError):
            place.transport.read(place.path / "blobs" / DIGEST, 0, 10)
    place.send()
    assert (place.stored, victim.read_bytes()) == ({DIGEST: DATA}, DATA[:10])


def test_removing_a_link_to_a_folder_leaves_the_folder(place):
    place.transport.put(place.path / "kept/file", b"x")
    (place.seen / "link").symlink_to("kept")
    place.transport.remove(place.path / "link")
    assert [path.name for path in place.seen.rglob("*")] == ["kept", "file"]


def test_a_folder_is_listed_and_pruned_without_following_a_link(place):
    transport, kept = place.transport, place.path / "kept"
    for name in ("-a b", ".hidden", "folder/file"):
        transport.put(kept / name, b"12345")
    os.utime(place.seen / "kept/-a b", (0, 0))
    (place.seen / "kept/folder/up").symlink_to("..")
    for link in (place.seen / "link", place.seen / "kept/link"):
        link.symlink_to(place.path / "kept")
    found = transport.entries(kept)
    kinds = {name: stat.filemode(entry.mode)[0] for name, entry in found.items()}
    assert kinds == {"-a b": "-", ".hidden": "-", "folder": "d", "link": "l"}
    assert (found["-a b"].size, found["-a b"].age > 10**9 > found[".hidden"].age) == (5, True)
    for trap in (place.path / "link", kept / ".hidden"):
        with pytest.raises(NotADirectoryError):
            transport.entries(trap)
        with pytest.raises(NotADirectoryError):
            transport.discard(trap, "-a b")
    for name in ("folder", "link", "absent"):
        transport.discard(kept, name)
    assert set(transport.entries(kept)) == {"-a b", ".hidden"}
    transport.discard(kept, "-a b")
    assert os.listdir(place.seen / "kept") == [".hidden"]
    assert (transport.entries(kept / "absent"), transport.free(kept / "absent")) == ({}, None)
    assert 0 < transport.free(kept) <= shutil.disk_usage(place.seen).total


def test_a_folder_that_cannot_be_read_is_not_taken_for_empty(centre):
    with pytest.raises(PermissionError):
        centre.ssh.sizes(PurePosixPath("/run/lab/home/auditor"))
    with pytest.raises(PermissionError):
        centre.ssh.entries(PurePosixPath("/run/lab/home/auditor"))
    with pytest.raises(PermissionError):
        centre.ssh.put(PurePosixPath("/run/lab/file"), DATA * 100)


def test_one_connection_serves_many_calls_and_a_lost_one_is_replaced(centre):
    def logins():
        return centre.path("/run/lab/log/sshd.log").read_text().count("Accepted publickey")

    ssh, before = Ssh("centre"), logins()
    assert {ssh.run(["id", "-un"]).stdout for _ in range(10)} == {"heldout-job\n"}
    assert logins() == before + 1
    [session] = ssh._idle
    with ThreadPoolExecutor(1) as pool:
        cut = pool.submit(ssh.run, ["sh", "-c", "echo >>/run/lab/spool/once; sleep 9"])
        until(centre.path("/run/lab/spool/once").exists)
        nsenter = session._process.pid
        os.kill(int(Path(f"/proc/{nsenter}/task/{nsenter}/children").read_text()), signal.SIGKILL)
        with pytest.raises(ConnectionError, match="the connection to centre failed"):
            cut.result()
    assert ssh.run(["cat", "/run/lab/spool/once"]).stdout == "\n"


def test_a_refused_login_says_why(centre):
    with pytest.raises(OSError, match=r"Permission denied.*`ssh auditor@centre true`"):
        Ssh("auditor@centre").run(["true"])


@pytest.mark.parametrize("host", ["-oProxyCommand=id", "a@-b", "a b", "a;id", "`id`", "a\n", ""])
def test_a_host_cannot_be_an_option_or_a_command(host):
    with pytest.raises(InputError, match="not an SSH host"):
        Ssh(host)
    with pytest.raises(pydantic.ValidationError):
        SlurmSettings(partition="p", ssh=host)


@pytest.mark.parametrize(("spool", "account"), [("spool", None), ("/spool", "somebody")])
def test_a_site_behind_ssh_needs_a_whole_path_and_no_local_account(spool, account):
    slurm = SlurmSettings(partition="p", ssh="centre", submit_as=account)
    with pytest.raises(pydantic.ValidationError, match="with ssh"):
        Site(version=1, name="s", kind="centre", spool=spool, policy="p", slurm=slurm)
