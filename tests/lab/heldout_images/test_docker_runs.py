"""A vendor's Docker archive in whole runs, in the simulator and under Apptainer."""

from docker_images import Image, docker_layout, link, saved, started, with_shell

VENDORS = ["PATH=/opt/srv", "VENDOR=acme", "MODE=vendor's", "SHELL=/vendor", "LD_LIBRARY_PATH=/opt"]
# The score is a file in the model's working folder.
HARNESS = [
    "/bin/sh",
    "-ec",
    'server; /opt/busybox wget -qO /out/metrics.json "$HELDOUT_MODEL_URL/score"',
]
SCORES = {"opt/srv/score": b'{"accuracy": 0.25}', "etc/score": b'{"accuracy": 0.75}'}


def converted(desk, name, image):
    saved(desk.folder / f"{name}.tar", docker_layout(image))
    done = desk.heldout("build", f"{name}.tar", "-o", f"{name}.sif")
    assert done.returncode == 0, done.stderr
    return f"{name}.sif"


def starts(desk, model, harness):
    """The score, and how the model's program and the harness's were started."""
    ran = desk.run(desk.plan(model=model | {"routes": ["GET /score"]}, harness=harness))
    assert ran.ending == (0, "succeeded", None), ran.stderr
    assert desk.verify(ran.bundle)[0] == 0
    logs = desk.open(ran.bundle) / "logs"
    said = [started((logs / f"{role}.log").read_text()) for role in ("model", "harness")]
    return ran.result["metrics"]["accuracy"], *said


def test_entry_point_and_command_start_in_the_images_folder_with_its_variables(anywhere):
    no_shell = converted(anywhere, "m", Image(SCORES, Cmd=["serve", "a 'b'"], Env=VENDORS))
    plain = converted(anywhere, "h", Image(with_shell(), Env=VENDORS))
    env = {"MODE": "the plan's\n$HOME"}
    score, model, harness = starts(
        anywhere,
        {"image": no_shell, "env": env},
        {"image": plain, "env": env, "command": HARNESS},
    )
    assert (score, model[1]) == (0.25, ["./server", "serve", "a 'b'"])
    expected = env | {"VENDOR": "acme", "PATH": "/opt/srv", "SHELL": "/vendor"}
    expected |= {"HOME": "/home/heldout", "LD_LIBRARY_PATH": "/opt:/.singularity.d/libs"}
    for cwd, _, variables in (model, harness):
        assert cwd == "/opt/srv"
        assert {name: variables.get(name) for name in expected} == expected


def test_the_plans_workdir_and_path_win(anywhere):
    like_alpine = {"bin/sh": link("/opt/busybox")}
    image = Image(like_alpine, SCORES, Entrypoint=["server"], Cmd=["serve"], Env=["PATH=/nowhere"])
    part = {"image": converted(anywhere, "m", image), "workdir": "/etc"}
    part["env"] = {"PATH": "/opt/srv"}
    score, *both = starts(anywhere, part, part | {"command": HARNESS})
    assert score == 0.75
    for cwd, _, variables in both:
        assert (cwd, variables["PATH"]) == ("/etc", "/opt/srv")
