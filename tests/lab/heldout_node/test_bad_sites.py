"""Misconfigured sites, with the real Apptainer: each gets no key, and a reason naming its fault."""

import socket

import pytest

from heldout_node.root import prolog
from heldout_simulate.lab import layout
from no_key_rig import Bench, assert_ended
from rig import CLIENT, SERVE, Lab, predicate, until

SITE = layout.SHARED / "site"
CONF = layout.APPTAINER_PREFIX / "etc/apptainer/apptainer.conf"
NODE_CODE = layout.PREFIX / "lib/heldout_node"
SECOND_INTERFACE = "ip link add left0 type veth peer name left1"

# A site's script around Apptainer. It notes each container, and may change how that is started.
WRAPPER = f"""\
#!{layout.PREFIX}/python/bin/python3 -IS
import os, socket, subprocess, sys, time
words = sys.argv[1:]
def add(option): words.insert(words.index("exec") + 1, option)
if "exec" in words:
    role = next(word[11:] for word in words if word.startswith("--hostname="))
    role = "probe" if words[-1] == "probe" else role
    open("{SITE}/started/" + role, "w").close()
    exec(open("{SITE}/change.py").read())
os.execv("{layout.APPTAINER}", ["apptainer", *words])
"""
# The wrapper has no privileges, so it asks the site's daemon, which the test plays.
ASK_FOR_INTERFACE = f"""
if role == "model":
    with open("{SITE}/started/pid", "w") as file: print(os.getpid(), file=file)
    while os.path.exists("{SITE}/started/pid"): time.sleep(0.02)
"""


class Site(Bench):
    """A lab whose nodes take Apptainer's wrapper and configuration from a folder that we edit."""

    def __init__(self, folder, lab):
        super().__init__(folder, lab)
        self.files = lab.path(SITE)
        lab.sh(f"mkdir -p {SITE}/folder; mkdir -m 777 {SITE}/started; cp {CONF} {SITE}")
        (self.files / "folder/file").write_text("the host's")
        (self.files / "apptainer").write_text(WRAPPER)
        lab.sh(f"chmod -R a+rX {SITE}; chmod 755 {SITE}/apptainer")
        for node in (None, *layout.NODES):
            lab.sh(
                f"sed -i 's|{layout.APPTAINER}|{SITE}/apptainer|' /etc/heldout/policy.toml", node
            )
        self.on_nodes(f"mount --bind {SITE}/apptainer.conf {CONF}")
        self.restore = {}
        self.never_released = self.echo()

    def on_nodes(self, script):
        for node in layout.NODES:
            self.lab.sh(script, node)

    def wrap(self, change):
        (self.files / "change.py").write_text(change)
        (self.files / "change.py").chmod(0o644)

    def edit(self, name, old, new):
        """Change one of the lab's own files, until the test ends."""
        file = self.lab.path(name)
        text = file.read_text()
        assert old in text
        self.restore.setdefault(file, text)
        file.write_text(text.replace(old, new, 1))

    def mend(self):
        while self.restore:
            file, text = self.restore.popitem()
            file.write_text(text)
        self.wrap("")
        self.lab.sh(f"rm -f {SITE}/started/*")

    @property
    def started(self):
        return {file.name for file in (self.files / "started").iterdir()}

    def assert_refused(self, reason, fault, meanwhile=lambda process: None):
        ran = self.run(self.never_released, meanwhile)
        assert_ended(self, ran, "refused", reason)
        assert fault in ran.stderr
        return ran


@pytest.fixture(scope="module")
def running_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with Lab(folder / "home") as lab:
        yield Site(folder, lab)


@pytest.fixture
def site(running_site):
    running_site.mend()
    return running_site


@pytest.fixture
def host_socket(site):
    """A listener of the node's, outside every container."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(site.files / "socket"))
        listener.listen()
        (site.files / "socket").chmod(0o777)
        yield
        (site.files / "socket").unlink()


WRAPPERS = {
    "binds a host folder": (
        f"os.environ['APPTAINER_BIND'] = '{SITE}/folder:/mnt:ro'",
        "the model has a mount that the plan lacks: host {disk} at /mnt",
    ),
    "binds a host socket": (
        f"if role == 'harness': add('--bind={SITE}/socket:/run/site.sock')",
        "the harness has a mount that the plan lacks: host {disk} at /run/site.sock",
    ),
    "drops the seccomp option": (
        "words = [word for word in words if not word.startswith('--security')]",
        "the model has no seccomp filter",
    ),
    "makes the root writable": ("add('--writable-tmpfs')", "the model has a writable root"),
    "leaves a host file open, which PID 1 hands on and closes": (
        "if role == 'model':\n"
        f"    os.dup2(os.open('{SITE}/folder/file', os.O_RDONLY), 9)\n"
        "    words = [word.replace('; exit $?', ' & exec 9<&-; wait') for word in words]",
        "the model holds a descriptor from the host",
    ),
    "leaves a connection to the host open": (
        f"link = socket.socket(socket.AF_UNIX); link.connect('{SITE}/socket')\n"
        "os.dup2(link.fileno(), 9)",
        "the model holds a descriptor from the host",
    ),
    "copies the output to its own log": (
        f"tee = subprocess.Popen(['tee', '{SITE}/started/log-' + role], stdin=subprocess.PIPE)\n"
        "os.dup2(tee.stdin.fileno(), 2)",
        "the model holds a descriptor from the host",
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_bad_wrapper_gets_no_key(site, host_socket, name):
    change, fault = WRAPPERS[name]
    site.wrap(change)
    disk = site.lab.sh(f"findmnt --noheadings --output FSTYPE --target {SITE}").split()[-1]
    site.assert_refused("sandbox-mismatch", fault.format(disk=disk))


def test_a_site_that_drops_the_pid_namespace_gets_no_key(site):
    site.edit(SITE / "apptainer.conf", "\nallow pid ns = yes", "\nallow pid ns = no")
    site.assert_refused("sandbox-mismatch", "the model has no PID namespace of its own")


@pytest.mark.parametrize("role", ["model", "probe"])
def test_a_second_interface_in_the_models_namespace_gets_no_key(site, role):
    def add_interface(process):
        asked = site.files / "started/pid"
        pid = until(lambda: asked.exists() and asked.read_text().strip())
        node = site.lab.sh("squeue --noheader --states=RUNNING --format=%N")
        site.lab.sh(f"nsenter --target={pid} --net {SECOND_INTERFACE}", node)
        asked.unlink()

    site.wrap(ASK_FOR_INTERFACE.replace('"model"', repr(role)))
    ran = site.assert_refused("network-not-isolated", "interface left", add_interface)
    probes = predicate(ran.bundle, "run.json")["observed"]["probes"]
    assert len(probes) == (4 if role == "model" else 0)
    assert "request.json" not in ran.members


def test_with_a_second_interface_from_the_start_no_probe_is_sent(site):
    # Only a host-wide setting makes the kernel add one, so the lab's copy of our code does it.
    unshare = "linux.unshare(linux.NEWNET)"
    add = f"os.system('PATH=/usr/sbin:/usr/bin {SECOND_INTERFACE}')"
    site.edit(NODE_CODE / "runner/network.py", unshare, f"{unshare}; {add}")
    ran = site.assert_refused("network-not-isolated", "interface left")
    assert site.started == set()
    assert predicate(ran.bundle, "run.json")["observed"]["probes"] == []


def test_mounts_from_apptainer_conf_and_the_jobs_environment_have_no_effect(site):
    conf = SITE / "apptainer.conf"
    site.edit(conf, "\nmount hostfs = no", "\nmount hostfs = yes")
    site.edit(conf, "\nbind path = ", f"\nbind path = {SITE}/folder:/srv\nbind path = ")
    # Both the batch script and the runner start through this file, so sudo cannot drop these.
    variables = f"APPTAINER_BIND={SITE}/folder:/mnt SINGULARITY_BIND={SITE}/folder:/opt"
    site.edit(layout.PREFIX / "bin/node", "\nexec ", f"\nexport {variables}\nexec ")
    places = [f"{folder}/file" for folder in ("/srv", "/mnt", "/opt", SITE / "folder")]
    look = f"import json, os\nfound = json.dumps([p for p in {places} if os.path.exists(p)])\n"
    model = look + "def reply(body): return found.encode()\n" + SERVE
    harness = look + CLIENT + "open('/out/found', 'w').write(found + call(b'x')[1].decode())\n"
    ran = site.run(site.plan(model, harness + "score(1)"))
    assert ran.ending == (0, "succeeded", None), ran.stderr
    assert (site.open(ran.bundle) / "out/found").read_text() == "[][]"


def test_a_visible_process_list_gets_no_key_unless_the_terms_allow_it(site):
    strict, options = site.folder / "strict.sealed", ("--allow", "swap", "--allow", "core-dumps")
    assert site.heldout("seal", __file__, "-o", strict, *options).returncode == 0
    site.on_nodes("mount -o remount,hidepid=0 /proc")
    try:
        refused = site.run(site.echo(sealed=strict))
        ran = site.run(site.echo(sealed=site.seal("--allow", "visible-processes")))
    finally:
        site.on_nodes("mount -o remount,hidepid=2 /proc")
    assert_ended(site, refused, "refused", "node-processes-visible")
    assert "/proc has no hidepid=2" in refused.stderr
    assert ran.ending == (0, "succeeded", None), ran.stderr
    assert not predicate(ran.bundle, "prolog.json")["processes_hidden"]


NO_SWAP = "Filename\tType\tSize\tUsed\tPriority\n"
SOUND_KERNEL = {
    "swaps": NO_SWAP,
    "sys/kernel/core_pattern": "core\n",
    "sys/kernel/dmesg_restrict": "1\n",
    "sys/kernel/random/boot_id": "a-boot\n",
}


@pytest.mark.parametrize(
    ("name", "text", "changed"),
    [
        ("swaps", NO_SWAP, {}),
        ("swaps", None, {}),  # a kernel built without swap
        ("swaps", NO_SWAP + "/dev/sda2 partition 8388604 0 -2\n", {"swap": True}),
        ("sys/kernel/core_pattern", "/var/crash/core|%p\n", {}),
        ("sys/kernel/core_pattern", "|/usr/lib/systemd/coredump %P\n", {"core_dumps": True}),
        ("sys/kernel/core_pattern", "@/run/coredump.socket\n", {"core_dumps": True}),
        ("sys/kernel/dmesg_restrict", "0\n", {"kernel_log_hidden": False}),
    ],
)
def test_the_prolog_reads_the_kernels_settings(tmp_path, name, text, changed):
    for file, content in (SOUND_KERNEL | {name: text}).items():
        if content is not None:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(content)
    sound = {"boot": "a-boot", "swap": False, "core_dumps": False, "kernel_log_hidden": True}
    facts = prolog.kernel_facts(tmp_path)
    assert {fact: facts[fact] for fact in sound} == sound | changed
