"""`heldout site render`, `install`, `uninstall`, `enrol` and `certify`, on folders. Needs root."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from centre_rig import GUIDE, ROOT
from heldout import shipped, statements
from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout.formats.node import Certificate
from heldout.formats.policy import Policy
from heldout.formats.trust import Trust
from heldout_cli.main import cli
from heldout_control.site import Site
from heldout_images import tools
from heldout_node import node_policy
from heldout_node.setup import changes, enrolment

SITE_FILE = """\
version = 1
site = "example-centre"
spool = "/shared/heldout/spool"
users = ["heldout-job"]

[slurm]
nodes = "n[1-2]"
prologs = []
epilogs = []

[node]
runner_id = 64900
"""
CHOICES = (
    ("version = 1", "version = 1\nnode_network = false\nallow_lists = true"),
    ("[node]", '[node]\ngpu_reset = ["/usr/bin/reset-gpus", "-r"]'),
    ("[node]", "[node]\noverwrite_free_memory = true"),
)
GROUPS = ("[node]", '[node]\ngpu_groups = ["video", "render"]')
OWN = ("prologs = []", 'prologs = ["/etc/slurm/pro"]'), ("epilogs = []", 'epilogs = ["/e.d/*"]')
ETC = {"passwd": "root:x:0:0::/root:/bin/sh\n", "group": "root:x:0:", "shadow": "root:*:::::::\n"}


def site(*arguments):
    done = CliRunner().invoke(cli, ["site", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def site_file(folder, *changes):
    text = SITE_FILE
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "centre.toml").write_text(text)
    return folder / "centre.toml"


def render(folder, *changes):
    """With a token for the node code, whose real copy test_centre_guide installs."""
    site("render", site_file(folder, *changes), "-o", folder / "out")
    (folder / "out/code/bin").mkdir(parents=True)
    (folder / "out/code/bin/node").write_text("code")
    return folder / "out"


def tree(root):
    return {
        path: (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in root.rglob("*")
    }


@pytest.fixture
def image(tmp_path):
    (root := tmp_path / "image").joinpath("etc").mkdir(parents=True)
    for name, text in ETC.items():
        (root / "etc" / name).write_text(text)
    (root / "etc/shadow").chmod(0o640)
    return root


def test_the_defaults_render_the_files_that_the_lab_installs(tmp_path):
    out = render(tmp_path, ("n[1-2]", "ALL"))
    for name in ("prolog", "epilog", "sudoers", "subuid", "tmpfiles.conf"):
        assert (out / name).read_text() == (shipped.SLURM_CONF / name).read_text()
    open_to_all = (shipped.SLURM_CONF / "slurm.conf").read_text().removesuffix("\n")
    assert (out / "slurm.conf").read_text() == f"{open_to_all} AllowGroups=heldout-job\n"
    assert node_policy.read(out) == node_policy.read(shipped.SLURM_CONF) == node_policy.NodePolicy()
    ours, theirs = (
        Policy.parse(tomllib.loads((folder / "policy.toml").read_text()))
        for folder in (out, shipped.SLURM_CONF)
    )
    assert ours == theirs


def test_shellcheck_and_visudo_pass(tmp_path):
    out = render(tmp_path, *OWN, ('["heldout-job"]', '["ann", "b.c"]\nrunner = "heldout-job"'))
    scripts = [out / "site-prolog", out / "site-epilog", *shipped.SLURM_CONF.glob("bin/*")]
    scripts += shipped.SLURM_CONF.glob("package/*")
    scripts += [shipped.SLURM_CONF / name for name in ("prolog", "epilog", "node")]
    subprocess.run([tools.program("shellcheck", "shellcheck"), *scripts], check=True)
    visudo = tools.program("visudo", "sudo")
    its_library = {"LD_LIBRARY_PATH": str(visudo.parents[1] / "libexec/sudo")}
    for folder in (out, shipped.SLURM_CONF):
        subprocess.run([visudo, "-csf", folder / "sudoers"], env=its_library, check=True)
    assert "\nann, b.c ALL = (heldout-job) " in (out / "sudoers").read_text()


def test_a_slurm_with_lists_gets_ours_first(tmp_path):
    out = render(tmp_path, *OWN, ("[slurm]", "[slurm]\nlisted = true"))
    epilogs = re.findall(r"^Epilog=(.*)", (out / "slurm.conf").read_text(), re.MULTILINE)
    assert epilogs == ["/usr/local/lib/heldout/bin/epilog", "/e.d/*"]
    assert not (out / "site-epilog").exists()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"heldout-job"', '"ALL"', "line 4: users.0"),
        ("/shared/heldout/spool", "/run/heldout/spool", "uninstalling removes"),
        ('"heldout-job"', '"root"', "line 4: users.0"),
        ('"heldout-job"', '\n"a",\n"a\\nb"', "line 4: users.1"),
        ('"heldout-job"', '"heldout-run"', "runner: should not be one of"),
        ("n[1-2]", "n1 Default=YES", "line 7: slurm.nodes"),
        ("n[1-2]", "n1\\n", "line 7: slurm.nodes"),
        ("prologs = []", 'prologs = ["/a; true"]', "line 8: slurm.prologs.0"),
        ("epilogs = []", 'epilogs = ["/$(true)"]', "line 9: slurm.epilogs.0"),
        ("epilogs = []", 'epilogs = ["/usr/local/lib/heldout/bin/epilog"]', "line 9"),
        ("epilogs", "epilog", "line 9: unknown key 'slurm.epilog'; did you mean 'epilogs'"),
        ("/shared/heldout", "/a/..", "line 3: spool"),
        ("version = 1", 'version = 1\npartitions = ["default"]', "line 2: partitions.0"),
        ("64900", "0", "line 12: node.runner_id"),
        ("64900", "65534", "line 12: node.runner_id"),
        ("runner_id = 64900", "", "line 11: node.runner_id is missing"),
        ("version = 1", "version = ", "line 1"),
        ("version = 1", 'version = 1\nnode_network = "no"', "line 2: node_network"),
        ("[node]", '[node]\ngpu_reset = ["nvidia-smi"]', "line 12: node.gpu_reset: should start"),
        ("[node]", '[node]\ngpu_reset = ["/bin/smi -r"]', "each argument as an item"),
        ("[slurm]", '[slurm]\ngroups = ["a Default=YES"]', "line 7: slurm.groups.0"),
        ("[slurm]", '[slurm]\ngroups = ["All"]', "line 7: slurm.groups.0"),
        ("[node]", '[node]\ngpu_groups = ["disk"]', "line 12: node.gpu_groups.0"),
        ("[node]", '[node]\ngpu_groups = ["a:b"]', "line 12: node.gpu_groups.0"),
    ],
)
def test_a_mistake_is_refused_with_its_line(tmp_path, image, old, new, said):
    path, before = site_file(tmp_path, (old, new)), tree(tmp_path)
    for command in (("render", "-o", tmp_path / "out"), ("install", "--root", image)):
        with pytest.raises(InputError, match=re.escape(said)):
            site(*command, path)
    assert tree(tmp_path) == before


def test_render_replaces_only_its_own_folder(tmp_path):
    (render(tmp_path) / "notes").write_text("mine")
    with pytest.raises(InputError, match="not rendered"):
        render(tmp_path)


def test_install_repeats_upgrades_and_comes_out_exactly(tmp_path, image):
    out, before = render(tmp_path), tree(image)
    assert "would write /etc/sudoers.d/heldout" in site(
        "install", out, "--root", image, "--dry-run"
    )
    assert tree(image) == before
    site("install", out, "--root", image)
    assert (image / "etc/sudoers.d/heldout").stat().st_mode & 0o777 == 0o440
    assert site("install", out, "--root", image) == "Nothing to change.\n"
    (image / "usr/local/lib/heldout/bin/node").chmod(0o666)
    assert site("install", out, "--root", image) == "write /usr/local/lib/heldout\n"

    site("install", render(tmp_path, ("64900", "64901\ndiskless = true")), "--root", image)
    assert (image / "etc/group").read_text() == "root:x:0:\nheldout-run:x:64901:"
    assert (image / "etc/heldout/node.key").readlink() == Path("/run/heldout/identity/node.key")
    installed = tree(image)
    site("uninstall", "--root", image, "--dry-run")
    assert tree(image) == installed
    site("uninstall", "--root", image)
    assert tree(image) == before
    assert site("uninstall", "--root", image) == "Nothing to change.\n"


def test_the_centres_choices_reach_the_node_and_the_operator(tmp_path, image):
    out, config = render(tmp_path, *CHOICES), image / "etc/heldout"
    site("install", out, "--root", image)
    assert node_policy.read(config) == node_policy.NodePolicy(
        node_network=False,
        allow_lists=True,
        overwrite_free_memory=True,
        gpu_reset=["/usr/bin/reset-gpus", "-r"],
    )
    assert "node_network" not in (config / "policy.toml").read_text()
    home = Site.parse(tomllib.loads((out / "home-site.toml").read_text()))
    assert (home.node_network, home.allow_lists) == (False, True)
    said = site("install", render(tmp_path), "--root", image)
    assert said == "write /etc/heldout/node-policy.toml\n"
    assert node_policy.read(config) == node_policy.NodePolicy()


def test_a_folder_that_the_first_release_rendered_still_installs(tmp_path, image):
    out = render(tmp_path)
    (out / "node-policy.toml").unlink()
    with pytest.raises(FileNotFoundError):
        changes.install(out, image)
    options = json.loads((out / "node.json").read_text())
    del options["sha256"]["node-policy.toml"]
    (out / "node.json").write_text(json.dumps(options))
    site("install", out, "--root", image)
    record = json.loads((image / "etc/heldout/installed.json").read_text())
    assert set(record) == {"paths", "lines", "made", "version"}


def test_the_runner_joins_the_gpu_groups_and_leaves_only_those_that_we_added(tmp_path, image):
    group, gshadow = image / "etc/group", image / "etc/gshadow"
    with pytest.raises(InputError, match="/etc/group has no group video"):
        site("install", render(tmp_path, GROUPS), "--root", image)
    group.write_text("root:x:0:\nvideo:x:44:ann\nrender:x:105:heldout-run\n")
    gshadow.write_text("root:*::\nvideo:*::ann\nrender:!::\n")
    before = tree(image)
    for changed, left in (([], "ann\n"), ([GROUPS], "ann,heldout-run\n")) * 2:
        site("install", out := render(tmp_path, *changed), "--root", image)
        assert f"video:x:44:{left}render:x:105:heldout-run\n" in group.read_text()
        assert f"video:*::{left}" in gshadow.read_text()
    assert site("install", out, "--root", image) == "Nothing to change.\n"
    site("uninstall", "--root", image)
    assert tree(image) == before


def test_a_gpu_reset_that_another_account_could_change_is_refused(tmp_path, image, monkeypatch):
    target = changes.Target(image)
    target.live = True
    monkeypatch.setattr(changes, "Target", lambda root: target)
    (program := tmp_path / "reset").touch()
    os.chown(program, 1, 1)
    out = render(tmp_path, ("[node]", f'[node]\ngpu_reset = ["{program}"]'))
    with pytest.raises(InputError, match=r"reset \(uid 1, .* can be changed by another user"):
        changes.install(out, image)


def test_uninstall_keeps_what_was_not_ours(tmp_path, image):
    (image / "etc/passwd").write_text(theirs := "heldout-run:x:64900:64900::/:/bin/false\n")
    site("install", render(tmp_path), "--root", image)
    with (image / "etc/subuid").open("a") as file:
        file.write("ann:100000:65536\n")
    site("uninstall", "--root", image)
    assert (image / "etc/subuid").read_text() == "ann:100000:65536\n"
    assert (image / "etc/passwd").read_text() == theirs


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("mkdir ../elsewhere; ln -s ../elsewhere usr", "leads out of"),
        ("touch ../elsewhere; ln -s ../../elsewhere etc/subuid", "is a link"),
        ("mkdir -p usr/local; chmod g+w usr/local", "can be changed by another user"),
        ("mkdir -p usr/local; chown 1 usr", "can be changed by another user"),
        ("mkdir -m 1777 etc/sudoers.d", "can be changed by another user"),
        ("mkdir -m 1777 tmp; ln -s tmp/later usr", "can be changed by another user"),
        ("ln -s usr usr", "loop of links"),
        ("chmod o+w ..", "can be changed by another user"),
        ("chown 1 ../out/code/bin/node", "can be changed by another user"),
        ("ln -s /etc/hosts ../out/code/link", "is a link out of"),
        ("mkdir etc/sudoers.d; touch etc/sudoers.d/heldout", "is not ours"),
        ("mkdir etc/heldout; touch etc/heldout/node.key", "no image may hold"),
        ("mkdir etc/heldout; echo x >etc/heldout/installed.json", "is damaged"),
        ("mkdir -p run/heldout/runs/7", "job 7 has node memory"),
        ("echo ann:x:64900:1::/: >>etc/passwd", "has ann as 64900"),
        ("echo ann:x:1900000001:1::/: >>etc/passwd", "ann has a uid within"),
        ("echo ann:1900000005:1 >etc/subgid", "clashes"),
        ("echo proc /proc proc defaults 0 0 >etc/fstab", "already mounts /proc"),
        ("rm -r ../out/code", "holds no node code"),
        ("rm -r etc", "not a node's root"),
    ],
)
def test_install_refuses_before_any_change(tmp_path, image, script, said):
    out = render(tmp_path)
    subprocess.run(["sh", "-ec", script], cwd=image, check=True)
    before = tree(tmp_path)
    with pytest.raises(InputError, match=said):
        site("install", out, "--root", image)
    assert tree(tmp_path) == before


def plant(folder, target):
    """Another account's link, in a folder like /tmp."""
    (shared := folder / "shared").mkdir()
    shared.chmod(0o1777)
    (shared / "link").symlink_to(target)
    os.lchown(shared / "link", 1, 1)
    return shared / "link"


@pytest.mark.parametrize("name", ["rendered", "root"])
def test_install_follows_no_link_of_another_account(tmp_path, image, name):
    given = {"rendered": render(tmp_path), "root": image}
    given[name] = plant(tmp_path, given[name])
    with pytest.raises(InputError, match=r"link \(uid 1, .* can be changed by another user"):
        changes.install(**given)


def test_a_script_whose_target_anybody_could_supply_is_refused(tmp_path, image, monkeypatch):
    target = changes.Target(image)
    target.live = True
    monkeypatch.setattr(changes, "Target", lambda root: target)
    (tmp_path / "epilogs").mkdir()
    (tmp_path / "epilogs/old").symlink_to(plant(tmp_path, "x").with_name("removed"))
    out = render(tmp_path, ("epilogs = []", f'epilogs = ["{tmp_path}/epilogs/*"]'))
    with pytest.raises(InputError, match=r"shared .* can be changed by another user"):
        changes.install(out, image)


@pytest.fixture
def nodes(tmp_path):
    """Two nodes' /etc/heldout, and a file of their requests."""
    policy, lines = render(tmp_path) / "policy.toml", []
    for name in ("n1", "n2"):
        (tmp_path / name).mkdir()
        shutil.copy(policy, tmp_path / name)
        lines.append(f"{name}: {enrolment.enrol(tmp_path / name, name, False, None)}\n")
    (tmp_path / "requests").write_text("".join(lines))
    return tmp_path


def certify(folder, *options):
    files = (folder / "centre.toml", folder / "requests", "--key", folder / "site.key")
    return site("certify", *files, "-o", folder / "certificates", *options)


def test_nodes_are_certified_renewed_and_revoked(nodes):
    entry, signed = certify(nodes, "--days", 2), nodes / "certificates/n1.json"
    [trusted] = Trust.parse(tomllib.loads(f"version = 1\n{entry}")).sites
    body = statements.verified(Certificate, signed.read_bytes(), [trusted.public]).body
    assert round((body.expires - time.time()) / 86400) == 2
    assert {(nodes / key).stat().st_mode & 0o777 for key in ("site.key", "n1/node.key")} == {0o600}
    assert "certified until" in enrolment.enrol(nodes / "n1", None, False, signed)
    with pytest.raises(InputError, match="not for this node's key"):
        enrolment.enrol(nodes / "n2", None, False, signed)

    assert body.key in enrolment.enrol(nodes / "n1", "n1", False, None)
    assert certify(nodes) == entry
    assert "no expiry" in enrolment.enrol(nodes / "n1", None, False, signed)
    key = PrivateKey.from_pem((nodes / "n1/node.key").read_bytes()).public
    named = {"site": body.site, "node": "n1", "key": key, "expires": 1}
    (nodes / "old").write_bytes(statements.certify_node(PrivateKey.generate(), **named))
    with pytest.raises(InputError, match="has expired"):
        enrolment.enrol(nodes / "n1", None, False, nodes / "old")

    assert body.key not in enrolment.enrol(nodes / "n1", "n1", True, None)
    assert not (nodes / "n1/node-cert.json").exists()
    (trust := nodes / "trust.toml").write_text(f"version = 1\n{entry}")
    revoke = ["trust", "revoke", "--all", "--node-of", str(signed), "--trust", str(trust)]
    CliRunner().invoke(cli, revoke, catch_exceptions=False)
    assert not Trust.parse(tomllib.loads(trust.read_text())).counts(key.id)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda a, b: [a, a.replace("n1 ", "n3 ").replace("n1:", "")], "have one key"),
        (lambda a, b: [a, b.replace("n2:", "n1:").replace(" n2 ", " n1 ")], "a second key"),
        (lambda a, b: [a.replace("n1:", "n2:")], "asks in the name of n1"),
        (lambda a, b: [a.replace("example-centre", "another")], "is for the site another"),
        (lambda a, b: [a.replace(" n1 ", " ../n1 ")], "line 1 of"),
        (lambda a, b: [a, "n2: command not found"], "line 2 of .* is not a request"),
        (lambda a, b: [""], "no request"),
        (lambda a, b: [a, b.replace("n2:", "").replace(" n2 ", " n3 ")], "n3 is not among"),
    ],
)
def test_a_bad_request_certifies_nothing(nodes, change, said):
    requests = nodes / "requests"
    requests.write_text("\n".join(change(*requests.read_text().splitlines())))
    before = tree(nodes)
    with pytest.raises(InputError, match=said):
        certify(nodes)
    assert tree(nodes) == before


@pytest.mark.parametrize("name", ["node.key", "node-cert.json"])
def test_enrol_follows_no_link_of_another_account(nodes, name):
    (victim := nodes / "victim").write_text("root's own")
    (nodes / "n1" / name).unlink(missing_ok=True)
    (nodes / "n1" / name).symlink_to(plant(nodes, victim))
    with pytest.raises(InputError, match="can be changed by another user"):
        enrolment.enrol(nodes / "n1", "n1", True, None)
    assert victim.read_text() == "root's own"


def test_a_key_that_others_can_read_is_refused(nodes):
    certify(nodes)
    (nodes / "site.key").chmod(0o644)
    with pytest.raises(InputError, match="others can read"):
        certify(nodes)


def test_no_key_is_made_in_a_chroot(nodes):
    (nodes / "n1/node.key").unlink()
    program = f"""import os, pathlib
from heldout_node.setup.enrolment import Policy, Request, enrol
enrol(pathlib.Path("{nodes}/n2"), "n2", False, None)  # loads all that it needs
os.chroot("{nodes}")
enrol(pathlib.Path("/n1"), "n1", False, None)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "this is a chroot" in done.stderr
    assert not (nodes / "n1/node.key").exists()


def code_lines(path):
    lines = dict(enumerate(map(str.strip, path.read_text().splitlines()), 1))
    for node in ast.walk(ast.parse(path.read_text())) if path.suffix == ".py" else ():
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            lines |= dict.fromkeys(range(node.lineno, node.end_lineno + 1), "")
    return sum(bool(line) and not line.startswith("#") for line in lines.values())


def test_the_guide_lists_all_that_root_runs_with_its_size():
    program = """import sys, heldout_node.__main__
from heldout_node.root import epilog, orphans, prolog
assert "pydantic" not in sys.modules
print(*(m.__file__ for name, m in sys.modules.items() if name.startswith("heldout")))"""
    loaded = map(Path, subprocess.check_output([sys.executable, "-c", program], text=True).split())
    scripts = (ROOT / "slurm-conf" / name for name in ("prolog", "epilog", "bin/node"))
    sizes = {os.path.relpath(path, ROOT): code_lines(path) for path in (*scripts, *loaded)}
    section = GUIDE.split("## What runs as root")[1].split("\n## ")[0]
    listed = {name: int(n) for name, n in re.findall(r"\| `(\S+)` \| (\d+) \|", section)}
    assert listed == {name: size for name, size in sizes.items() if size}
    assert f"| all | | {sum(sizes.values())} |" in section


@pytest.mark.parametrize(
    ("name", "line", "said"),
    [
        ("image/etc/passwd", "heldout-run:x:64900:64900::/home/a:/bin/bash", "can log in"),
        ("image/etc/fstab", "proc /proc proc hidepid=2,gid=649001 0 0", "already mounts"),
        ("image/etc/fstab", "proc /proc proc gid=64900 0 0", "already mounts"),
        ("out/sudoers", "broken", "changed after rendering"),
        ("out/node.json", "broken", "damaged"),
    ],
)
def test_what_would_harm_the_node_is_refused(tmp_path, image, name, line, said):
    out = render(tmp_path)
    with (tmp_path / name).open("a") as file:
        file.write(f"{line}\n")
    with pytest.raises(InputError, match=said):
        changes.install(out, image)


def test_a_missing_script_of_the_site_is_refused_on_a_live_node(tmp_path, image, monkeypatch):
    target = changes.Target(image)
    target.live = True
    monkeypatch.setattr(changes, "Target", lambda root: target)
    with pytest.raises(InputError, match="not a program here"):
        changes.install(render(tmp_path, ("prologs = []", 'prologs = ["/no/such"]')), image)


def test_uninstall_names_a_line_that_somebody_changed(tmp_path, image):
    site("install", render(tmp_path), "--root", image)
    passwd = image / "etc/passwd"
    passwd.write_text(passwd.read_text().replace("/usr/sbin/nologin", "/bin/false"))
    assert "leave to you in /etc/passwd" in site("uninstall", "--root", image)
