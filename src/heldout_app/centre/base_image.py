"""Puts the base image into a node's install, where plans of version 2 need it."""

import shutil
from pathlib import Path

from heldout import sif
from heldout.errors import InputError
from heldout.formats.base import PLAN_VERSIONS
from heldout_app.progress import warn
from heldout_images import images
from heldout_node.settings import BASE_IMAGE


def add(install: Path, given: Path | None) -> list[int]:
    """Copy the base image into an install, and return the versions of a plan that it can run.

    Without `given` the image is built here. A host that cannot do that gets an install that runs
    version 1 alone, and a warning.
    """
    if given and not (given.is_file() and sif.is_sif(given)):
        raise InputError(f"the base image {given} is not a SIF. Make one with `heldout build`.")
    try:
        image = given or images.base_image()
    except InputError as error:
        warn(
            f"the base image cannot be built here: {error}\nThese nodes will run plans of version "
            "1 alone. For later versions, build any folder with `heldout build` on a Debian host "
            "that you trust, and give that image to `site render` or `site account` as "
            "--base-image."
        )
        return [1]
    Path(shutil.copyfile(image, install / BASE_IMAGE)).chmod(0o644)
    return list(PLAN_VERSIONS)
