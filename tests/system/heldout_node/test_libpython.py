"""A Python in /usr that needs libpython, as RHEL's does, is copied with that library."""

import os
import subprocess
import sysconfig

from checkout import CHECKOUT
from heldout_images import tools

# All that such a Python's program holds. Debian's own has the library built in.
MAIN = "int Py_BytesMain(int, char **); int main(int n, char **v) { return Py_BytesMain(n, v); }"
COPY = """import pathlib, sys
from heldout_node import install
assert sys.base_prefix == "/usr"
install.install_interpreter(pathlib.Path(sys.argv[1]))"""


def test_the_copy_loads_its_own_libpython_and_not_the_systems(tmp_path):
    debian = tools.debian(["libc6-dev", "libpython3.11", "tcc"])
    [libraries] = debian.glob("usr/lib/*-linux-*")
    original, copy = tmp_path / "python3", tmp_path / "copy"
    options = [f"-B{libraries}/tcc", "-nostdlib", "-o", original, "-", libraries / "crt1.o"]
    options += [libraries / "libpython3.11.so.1.0", f"/usr/lib/{libraries.name}/libc.so.6"]
    subprocess.run([debian / "usr/bin/tcc", *options], input=MAIN, text=True, check=True)
    copy.mkdir()
    ours = os.pathsep.join(str(CHECKOUT / name) for name in ("src", "node"))
    ours += os.pathsep + sysconfig.get_path("purelib")
    env = {"PYTHONPATH": ours, "LD_LIBRARY_PATH": str(libraries)}
    subprocess.run([original, "-SBc", COPY, copy], env=env, check=True)
    show = [copy / "bin/python3", "-ISc", "import ctypes; print(open('/proc/self/maps').read())"]
    mapped = subprocess.check_output(show, env={}, text=True).split()
    assert {name for name in mapped if "/libpython" in name} == {f"{copy}/bin/libpython.so"}
