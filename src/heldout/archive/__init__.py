"""Regular files and folders as a deterministic tar stream, and a strict reader for it.

The stream is GNU tar with owner, group and time 0 and modes 644 or 755, so the same files give the
same bytes and `tar` opens them. Contents are streamed; only a small record for each name is kept.
Of `tarfile` we use the header codec alone.
"""

from heldout.archive._entries import MAX_DEPTH, MAX_NAME, Entry, Limits, Read, Write, raw_name
from heldout.archive._pack import contents, pack, packed_size
from heldout.archive._read import Member, members
from heldout.archive._scan import MAX_SCANNED_DEPTH, MAX_SCANNED_NAME, TooLarge, scan, scan_image
from heldout.archive._unpack import unpack

__all__ = [
    "MAX_DEPTH",
    "MAX_NAME",
    "MAX_SCANNED_DEPTH",
    "MAX_SCANNED_NAME",
    "Entry",
    "Limits",
    "Member",
    "Read",
    "TooLarge",
    "Write",
    "contents",
    "members",
    "pack",
    "packed_size",
    "raw_name",
    "scan",
    "scan_image",
    "unpack",
]
