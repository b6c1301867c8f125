"""Three models on one dataset, by changing only `image` in one plan, and two other attempts."""

from rig import ANY_HOST, SERVE

MARKUP = "<img src=x onerror=alert(1)>"
RIGHT = {"middling": 24, "winner": 39, "weak": 21}  # of 40 items
_PLAN = """name = "contest"
dataset.sealed = "quiz.sealed"
model = {{ image = "{image}", routes = ["POST /predict"]{more} }}
[harness.builtin]
input = "text"
label = "label"
request = "{{input}}"
answer = "label"
"""
_MODEL = """import json
def reply(body):
    n = int(json.loads(body).split()[1])
    return json.dumps({{"label": (n + (n >= {right})) % 2}}).encode()
"""


def hold(desk):
    """Returns the five runs: three scores, a failure, and a refusal. They use up the terms."""
    items = "".join(f"item {n},{n % 2}\n" for n in range(40))
    (desk.folder / "quiz.csv").write_text(f"text,label\n{items}")
    sealing = ("seal", "quiz.csv", "-o", "quiz.sealed", "--max-runs", 3, *ANY_HOST)
    assert desk.heldout(*sealing).returncode == 0

    def run(name, program, more=""):
        if program:
            desk.image(program).rename(desk.folder / name)
        (plan := desk.folder / "contest.toml").write_text(_PLAN.format(image=name, more=more))
        return desk.run(plan)

    failed = run("broken", "raise SystemExit('no weights')", f', label = "{MARKUP}"')
    scored = [run(name, _MODEL.format(right=right) + SERVE) for name, right in RIGHT.items()]
    return [*scored, failed, run("weak", None)]
