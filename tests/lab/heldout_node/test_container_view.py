"""What a container sees: the same in the simulator as under Apptainer, so a rehearsal predicts."""

import json
import re
import shutil

import pytest

from rig import CLIENT, SERVE, Desk

LOOK = """
import json, os, pwd, grp, resource, socket, stat
def works(step):
    try: return step() and True
    except OSError as error: return error.strerror
def look():
    files, waiting = {}, ["/"]
    while waiting:
        for entry in os.scandir(waiting.pop()):
            mode = entry.stat(follow_symlinks=False).st_mode
            what = os.readlink(entry.path) if entry.is_symlink() else stat.filemode(mode)[0]
            files[entry.path] = what + (" writable" if os.access(entry.path, os.W_OK) else "")
            if stat.S_ISDIR(mode) and entry.path != "/proc": waiting.append(entry.path)
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    user = pwd.getpwuid(os.getuid())
    return {
        "files": files,
        "variables": dict(os.environ),
        "limits": {n: resource.getrlimit(getattr(resource, f"RLIMIT_{n}")) for n in
                   ("CORE", "MSGQUEUE", "NPROC", "NOFILE")},
        "names": {
            "host": socket.gethostname(),
            "addresses": [socket.gethostbyname(n) for n in ("localhost", socket.gethostname())],
            "user": [user.pw_name, user.pw_dir, grp.getgrgid(os.getgid()).gr_name],
            "folder": os.getcwd(),
            "texts": [open(f"/etc/{name}").read() for name in ("hosts", "hostname")],
        },
        "kernel": {
            **{name: status[name] for name in ("Umask", "CapEff", "NoNewPrivs", "Seccomp")},
            "memfd": works(lambda: os.memfd_create("x")),
            "terminal": works(os.openpty),
            "cpus": open("/sys/devices/system/cpu/possible").read(),
        },
    }
"""
MODEL = LOOK + "def reply(body): return json.dumps(look()).encode()\n" + SERVE
HARNESS = LOOK + CLIENT + "seen = {'model': json.loads(call(b'x')[1]), 'harness': look()}\n"
HARNESS += "json.dump(seen, open('/out/seen', 'w'))\nscore(1)"

# What only Apptainer lets a container write. A rehearsal that passes cannot have relied on it.
STRICTER = {"/dev": ("d writable", "d")} | {
    f"/etc/{name}": ("- writable", "-") for name in ("passwd", "group", "hostname", "resolv.conf")
}


@pytest.fixture(scope="module")
def views(lab, tmp_path_factory):
    """By place and container, what the same two SIFs saw."""
    real = Desk(tmp_path_factory.mktemp("real"), lab)
    simulated = Desk(tmp_path_factory.mktemp("simulated"))
    weights = real.folder / "weights"
    weights.mkdir()
    shutil.copy(__file__, weights)
    model = {"image": str(real.image(MODEL)), "workdir": "/inputs/w", "inputs": {"w": str(weights)}}
    harness = {"image": str(real.image(HARNESS))}
    found = {}
    for desk in (real, simulated):
        ran = desk.run(desk.plan(model=model, harness=harness))
        assert ran.ending == (0, "succeeded", None), ran.stderr
        found[desk.level] = json.loads((desk.open(ran.bundle) / "out/seen").read_text())
        for view in found[desk.level].values():  # the relay's port and the job's id are by chance
            text = re.sub(r"(127.0.0.1:|/runs/)\d+", r"\1N", json.dumps(view["variables"]))
            view["variables"] = json.loads(text)
    return found


@pytest.mark.parametrize("aspect", ["files", "variables", "limits", "names", "kernel"])
@pytest.mark.parametrize("role", ["model", "harness"])
def test_the_simulator_shows_what_apptainer_shows(views, role, aspect):
    real, simulated = (views[level][role][aspect] for level in ("centre", "simulated"))
    differing = {name for name in real | simulated if real.get(name) != simulated.get(name)}
    found = {name: (real.get(name), simulated.get(name)) for name in differing}
    assert real and found == (STRICTER if aspect == "files" else {})


def test_a_container_knows_its_own_name_its_cpus_and_its_working_folder(views):
    model, harness = views["centre"]["model"], views["centre"]["harness"]
    assert (model["names"]["host"], model["names"]["addresses"]) == ("model", ["127.0.0.1"] * 2)
    assert (model["names"]["folder"], harness["names"]["folder"]) == ("/inputs/w", "/app")
    with open("/sys/devices/system/cpu/possible") as cpus:
        assert model["kernel"]["cpus"] == cpus.read()
    assert model["kernel"]["memfd"] is True  # the plan sets no limit for it to escape


@pytest.mark.parametrize("role", ["model", "harness"])
def test_a_working_folder_that_the_image_lacks_is_named_and_spends_nothing(simulated, role):
    ran = simulated.run(simulated.plan(**{role: {"workdir": "/nowhere"}}))
    assert ran.ending == (3, "failed", "image-unusable")
    assert "/nowhere" in ran.stderr and "release.json" not in ran.members
