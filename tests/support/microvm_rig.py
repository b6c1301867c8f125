"""The digits model in a microVM."""

import tomllib

import tomli_w

from digits_direct import DIGITS, direct_accuracy
from heldout_images import images
from rig import ANY_HOST


def check_digits(desk):
    """Run it on data whose terms require the property, and verify it with that demand."""
    sealing = ("seal", DIGITS / "data/heldout.csv", "-o", "digits.sealed", "--require", "microvm")
    done = desk.heldout(*sealing, *ANY_HOST)
    assert done.returncode == 0, done.stderr
    plan = tomllib.loads((DIGITS / "plan.toml").read_text())
    for role in ("model", "harness"):
        folder = DIGITS / role
        plan[role]["image"] = str(images.cached_build(folder) if desk.lab else folder)
    (path := desk.folder / "digits.toml").write_text(tomli_w.dumps(plan))
    done = desk.heldout("check", path)
    assert done.returncode == 2
    assert 'give the model isolation = "microvm"' in done.stderr

    plan["model"]["isolation"] = "microvm"
    path.write_text(tomli_w.dumps(plan))
    ran = desk.run(path)
    assert ran.ending == (0, "succeeded", None), (ran.result, ran.stderr)
    assert ran.result["metrics"] == {"accuracy": round(direct_accuracy(), 4)}
    assert ran.record["summary"]["wipe"]["clean"]
    done = desk.heldout("verify", ran.bundle, "--trust", desk.trust, "--require", "microvm")
    assert done.returncode == 0, done.stdout
    verdict = desk.verify(ran.bundle)[1]
    assert "microvm" in verdict["properties"]
    assert verdict["settings"]["microVM observed"].endswith(", booted")
    assert "own-kernel" not in [caution["id"] for caution in verdict["cautions"]]
    assert "the kernel and the CPU were the host's" not in str(verdict["not_established"])
