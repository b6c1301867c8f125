"""How a home reaches its site: the transport, the scheduler and the spool that site.toml names."""

from functools import cached_property
from pathlib import Path, PurePosixPath

from heldout_control.courier import Courier
from heldout_control.interface import CourierPlane, Receiver
from heldout_control.pyslurm_driver import Pyslurm
from heldout_control.scheduler import Scheduler
from heldout_control.site import Site
from heldout_control.slurm import SlurmCommands
from heldout_control.ssh import Ssh
from heldout_control.transport import Local, SpoolBlobs, Transport


class Link:
    def __init__(self, home: Path, site: Site) -> None:
        self._home, self._site = home, site
        self.spool = PurePosixPath(home / site.spool)

    @cached_property
    def transport(self) -> Transport:
        slurm = self._site.slurm
        return Ssh(slurm.ssh) if slurm and slurm.ssh else Local(slurm.submit_as if slurm else None)

    @cached_property
    def scheduler(self) -> Scheduler:
        if slurm := self._site.slurm:
            driver = Pyslurm if slurm.driver == "pyslurm" else SlurmCommands
            return driver(self.transport, slurm)
        from heldout_simulate.scheduler import Simulator

        return Simulator(self._home / "simulator", Path(self.spool))

    @property
    def blobs(self) -> Receiver:
        return SpoolBlobs(self.transport, self.spool)

    def courier(self, plane: CourierPlane, only: int | None = None) -> Courier:
        return Courier(plane, self._site, self.scheduler, self.transport, self.spool, only)
