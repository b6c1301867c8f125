"""Checks a sweep, counts its cost, and makes the runs that it still lacks."""

import secrets
from collections import Counter
from dataclasses import replace
from pathlib import Path

from heldout import files
from heldout.config import pinned_env
from heldout.errors import InputError
from heldout.formats.plan import Plan
from heldout.formats.trust import Trust
from heldout_app import output_paths
from heldout_app.auditor import comparison
from heldout_app.evaluator import artifacts, named_offer, outbox, pin_plan, run_plan, waiting
from heldout_app.evaluator.sweep import folder
from heldout_app.evaluator.sweep.grid import Grid
from heldout_app.home.home import Home
from heldout_app.locking import locked
from heldout_app.progress import Reporter
from heldout_control.interface import RunStatus

_PAST_THE_KEY = ("running", "stopping", "recorded")


def _prefixed(report: Reporter, place: str) -> Reporter:
    return lambda doing, fraction: report(f"{place}: {doing}", fraction)


def _unspent(resolved: pin_plan.Resolved) -> pin_plan.Resolved:
    """The same, as if its offer had never been run."""
    if not (offer := resolved.offer):
        return resolved
    fresh = offer.registered.model_copy(update={"releases": 0})
    return replace(resolved, offer=replace(offer, registered=fresh))


class Sweep:
    """Making one signs and writes nothing."""

    def __init__(self, home: Home, grid: Grid, output: Path, report: Reporter) -> None:
        self._home, self._output = home, output
        earlier = folder.listing(output) if (output / folder.LIST).exists() else None
        if earlier is None:
            output_paths.check_folder_output(output)
        self._plans: list[tuple[Plan, list[artifacts.Source]]] = []
        self._offers: dict[str, named_offer.Named] = {}  # by digest
        cells = []
        for label, typed in grid.variants.items():
            try:
                resolved = pin_plan.resolve(home, typed, grid.folder, report)
                # As if none were used: a sweep that goes on may need no more releases.
                run_plan.check_gate(home, _unspent(resolved), 0)
            except InputError as error:
                raise InputError(f"in the variant '{label}', {error}") from None
            if resolved.offer:
                self._offers[resolved.offer.registered.terms] = resolved.offer
            for seed in grid.seeds:  # without hashing the images again
                pinned = pinned_env.pinned(seed, typed.resources.cpus, typed.ambient)
                plan = resolved.plan.model_copy(update={"ambient": pinned})
                self._plans.append((plan, resolved.sources))
                cells.append(folder.Cell(variant=label, seed=seed, plan=folder.pin(plan)))
        self.used, self.allowed = resolved.releases, resolved.terms.max_runs
        self.listed = folder.Listing(
            id=earlier.id if earlier else secrets.token_hex(6),
            name=earlier.name if earlier else grid.name,
            after=earlier.after if earlier else max(outbox.submitted(home), default=0),
            metric=grid.metric,
            better=grid.better,
            cells=cells,
        )
        if earlier and earlier.cells != cells:
            raise InputError(
                f"{output} holds another sweep: the variants, seeds, plan, files, home or relay "
                "have changed since it began. Put them back, or name a new folder with -o."
            )
        for index, cell in enumerate(cells):
            try:
                outbox.check_signable(self._named(index))
            except InputError as error:
                raise InputError(f"in the variant '{cell.variant}', {error}") from None
        lacking, begun = self._lacking(), self._begun()
        self.done = len(cells) - len(lacking)
        keyless = [n for n in lacking if n not in begun or begun[n].state not in _PAST_THE_KEY]
        self.releases = len(keyless)
        if self.allowed is not None and self.releases > (left := max(0, self.allowed - self.used)):
            raise InputError(
                f"the sweep needs {self.releases} key releases, and the terms of "
                f"{resolved.terms.name} leave {left} of {self.allowed}. Nothing was spent. "
                "Use fewer variants or seeds."
            )
        self._check_offers([self._plans[index][0] for index in keyless])

    @property
    def _trusts(self) -> dict[str, Trust]:
        """Read each time, since the first run of an offer adds its provider's keys."""
        return {str(self._home.path / "trust.toml"): self._home.trust}

    def _check_offers(self, plans: list[Plan]) -> None:
        """Raises InputError unless each offer has runs left for all of its plans."""
        for digest, needed in Counter(plan.offer.terms for plan in plans if plan.offer).items():
            offer, used = self._offers[digest].offer, self._offers[digest].registered.releases
            if offer.max_runs is not None and needed > (left := max(0, offer.max_runs - used)):
                raise InputError(
                    f"the sweep needs {needed} runs of the offer {offer.name}, which has {left} of "
                    f"{offer.max_runs} left. Nothing was spent. Use fewer variants or seeds, or "
                    "ask its provider for a new offer."
                )

    def run(self, report: Reporter) -> list[comparison.Run]:
        """One run at a time: in an embedded home, nobody would carry a second job's key."""
        home, output, listed = self._home, self._output, self.listed
        output.mkdir(parents=True, exist_ok=True)
        with locked(output):
            if (output / folder.LIST).exists() and folder.listing(output).id != listed.id:
                raise InputError(f"another sweep has just taken {output}. Name a new folder.")
            files.write(output / folder.LIST, listed.encode())
            begun = self._begun()
            for index in self._lacking():
                say = _prefixed(report, f"{index + 1} of {len(listed.cells)}")
                number = begun[index].run if index in begun else self._submit(index, say)
                run_plan.collect(home, number, listed.bundle(output, index), say)
            return folder.runs(output, listed, self._trusts)

    def _submit(self, index: int, report: Reporter) -> int:
        if offer := self._plans[index][0].offer:
            named_offer.adopt_keys(self._home, named_offer.registered(self._home, offer.terms))
        artifacts.stage(self._home, self._plans[index][1], report)
        return outbox.admit(self._home, self._named(index))

    def _named(self, index: int) -> Plan:
        return self._plans[index][0].model_copy(update={"name": self.listed.plan_name(index)})

    def _lacking(self) -> list[int]:
        """The cells with no bundle. A wrong one is found now, before more is spent."""
        lacking = []
        for index in range(len(self._plans)):
            if self.listed.bundle(self._output, index).exists():
                folder.run_of(self._output, self.listed, index, self._trusts)
            else:
                lacking.append(index)
        return lacking

    def _begun(self) -> dict[int, RunStatus]:
        """By cell. The outbox notes a run before it lets go of its plan, so none is missed."""
        cells = {self.listed.plan_name(index): index for index in range(len(self._plans))}
        begun: dict[int, RunStatus] = {}
        for number in outbox.submitted(self._home):
            if number > self.listed.after:
                run = waiting.status(self._home, number)
                if run.name in cells:
                    begun.setdefault(cells[run.name], run)  # not a later replay of it
        return begun
