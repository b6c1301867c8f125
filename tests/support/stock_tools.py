"""Images of the stock evaluation tools, and ways to run them outside a run."""

import importlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from heldout import shipped
from heldout_images import images, tools


def modules(tool, *names):
    """Import files of an adapter. The two adapters have files of the same names."""
    folder, before = str(shipped.CONTAINERS / tool), set(sys.modules)
    sys.path.insert(0, folder)
    try:
        return SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    finally:
        sys.path.remove(folder)
        for name in set(sys.modules) - before:
            if (getattr(sys.modules[name], "__file__", None) or "").startswith(folder):
                del sys.modules[name]


def image(tool):
    """The tool's image, built once for each state of its folder."""
    folder = shipped.CONTAINERS / tool
    texts = [path.read_text() for path in sorted(folder.iterdir()) if path.is_file()]
    name = tools.entry_name(f"test-{tool}", images.base_image().parent.name, *texts)

    def build(entry):
        images.build(folder, entry / "image.sif", requirements=folder / "requirements.txt")

    return tools.cached(name, build) / "image.sif"


def inside(tool, data, command, **env):
    """Run a command in the tool's image, with `data` at /data. Return its /out and what it said."""
    out = Path(tempfile.mkdtemp(dir=data.parent))
    options = ["--userns", "--containall", "--pwd=/data", f"--bind={data}:/data:ro,{out}:/out"]
    variables = ["env", *(f"{name}={value}" for name, value in env.items())]
    done = subprocess.run(
        [tools.apptainer(), "--quiet", "exec", *options, image(tool), *variables, *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return out, done


def adapted(tool, data, url, arguments, metrics, shard=None, **env):
    """Run the adapter with what a harness is given."""
    env |= {"HELDOUT_MODEL_URL": url, "MODEL_NAME": "m", "HELDOUT_METRICS": json.dumps(metrics)}
    if shard:
        env |= {"HELDOUT_SHARD": shard[0], "HELDOUT_SHARDS": shard[1]}
    return inside(tool, data, ["/app/run", *arguments], **env)


def items(out):
    return [json.loads(line) for line in (out / "items.jsonl").read_text().splitlines()]


def sealed(desk, folder, *options):
    path = shutil.copytree(folder, desk.folder / "data").with_suffix(".sealed")
    done = desk.heldout("seal", path.with_suffix(""), "-o", path, *options)
    assert done.returncode == 0, done.stderr
    return path
