"""How a home reaches its site: the transport, the scheduler and the spool that site.toml names."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path, PurePosixPath

from heldout_app.operator.uploads import SpoolUploads
from heldout_control.courier import Courier
from heldout_control.interface import CourierPlane, Receiver
from heldout_control.scheduler.base import Scheduler
from heldout_control.scheduler.pyslurm_driver import Pyslurm
from heldout_control.scheduler.slurm_cli import SlurmCommands
from heldout_control.site import Site
from heldout_control.transport.base import Local, Transport
from heldout_control.transport.ssh import Ssh


class Link:
    def __init__(self, home: Path, site: Site, reserved: Callable[[Path], int]) -> None:
        """`reserved` gives the bytes that the home needs of the disk that holds a folder."""
        self._home, self._site, self._reserved = home, site, reserved
        self.spool = PurePosixPath(home / site.spool)

    @cached_property
    def transport(self) -> Transport:
        slurm = self._site.slurm
        if slurm and slurm.ssh:
            return Ssh(slurm.ssh)
        return Local(slurm.submit_as if slurm else None, self._reserved)

    @cached_property
    def scheduler(self) -> Scheduler:
        if slurm := self._site.slurm:
            driver = Pyslurm if slurm.driver == "pyslurm" else SlurmCommands
            return driver(self.transport, slurm)
        from heldout_simulate.scheduler import Simulator

        return Simulator(self._home / "simulator", Path(self.spool))

    @property
    def blobs(self) -> Receiver:
        return SpoolUploads(self.transport, self.spool, self._home)

    def courier(self, plane: CourierPlane, *only: int) -> Courier:
        return Courier(plane, self._site, self.scheduler, self.transport, self.spool, only)
