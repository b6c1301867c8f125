"""Says what the ratios depend on: the cores, the load, and whether the CPU has SHA instructions."""

import hashlib
import os
import time
from pathlib import Path


def main() -> None:
    flags = set(Path("/proc/cpuinfo").read_text().split())
    has = "has" if flags & {"sha_ni", "sha2"} else "lacks"
    block, started = bytes(256 << 20), time.perf_counter()
    hashlib.sha256(block)
    speed = len(block) / (time.perf_counter() - started) / 1e9
    print(
        f"{os.cpu_count()} cores, at a load of {os.getloadavg()[0]:.1f}. The CPU {has} SHA "
        f"instructions, and one core hashes {speed:.2f} GB/s."
    )


if __name__ == "__main__":
    main()
