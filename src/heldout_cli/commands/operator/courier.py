"""The courier's command."""

import signal
import threading

import click

from heldout_app.home.home import Home
from heldout_control import logs


@click.command("courier")
@click.option("--until-idle", is_flag=True, help="End once no run is open.")
def courier_command(until_idle: bool) -> None:
    """Carry every open run to the site, and its evidence back.

    Run it on a login node, in a home that joined with a courier's code, or in the operator's home
    with `ssh` in site.toml. It may be stopped and started at any time: the jobs go on.
    """
    home, stop = Home(), threading.Event()
    courier = home.link.courier(home.courier_plane)

    def end_after_this_step(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
        threading.Thread(target=stop.set).start()  # this thread may hold the event's lock

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, end_after_this_step)
    logs.configure()
    logs.event("courier-started", site=home.site.name)
    courier.serve(stop, until_idle)
    logs.event("courier-stopped")
