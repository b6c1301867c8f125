"""The spool: a folder on the shared file system, whose content nobody trusts.

`blobs/DIGEST` holds ciphertext, images and inputs, and is closed to accounts that cannot add to it.
`runs/NONCE/` holds one run's messages, which anyone may read.
"""

from pathlib import PurePath
from typing import TypeVar

P = TypeVar("P", bound=PurePath)

TRAFFIC = "traffic.json"
COMMENT_PREFIX = "heldout:"  # and the nonce: how the prolog knows one of our jobs


def blob(spool: P, digest: str) -> P:
    return spool / "blobs" / digest


def run_folder(spool: P, nonce: str) -> P:
    return spool / "runs" / nonce
