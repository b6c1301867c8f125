"""The libraries with which the built-in harness reads Parquet and workbooks, as pinned inputs.

Each folder is copied from the packages that `check` itself uses. They are pure Python or built
for the stable ABI, so the node's Python loads the same files, and a release can name their digests.
"""

import shutil
from importlib import metadata
from pathlib import Path

from heldout.errors import InputError
from heldout_images import tools

PACKAGES = {"parquet": ("arro3-core", "arro3-io"), "xlsx": ("openpyxl", "et-xmlfile")}


def folder(name: str) -> Path:
    """Return the folder with the libraries for "parquet" or "xlsx", made on first use."""
    try:
        packages = [metadata.distribution(package) for package in PACKAGES[name]]
    except metadata.PackageNotFoundError as error:
        raise InputError(f"cannot read {name} files: {error}. Install heldout again.") from None
    code = sorted(
        (file for package in packages for file in package.files or () if _is_code(file)), key=str
    )

    def fill(entry: Path) -> None:
        for file in code:
            (entry / name / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(str(file.locate()), entry / name / file)

    contents = (f"{file} {file.hash.value if file.hash else ''}" for file in code)
    return tools.cached(tools.entry_name("reader", *contents), fill) / name


def _is_code(file: metadata.PackagePath) -> bool:
    """Installers differ in what else they write, such as compiled files and their own names."""
    return file.suffix == ".py" or ".so" in file.suffixes
