"""Hands each leaf of an export to its dataset, and checks what lies between datasets."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from heldout import statements
from heldout.audit.backlog import Backlog
from heldout.audit.checks import Tally
from heldout.audit.dataset import Dataset
from heldout.audit.history import DatasetHistory
from heldout.audit.reading import Shown
from heldout.audit.run import FIRST
from heldout.errors import EvidenceError
from heldout.formats.ledger import Entry, dataset_tag
from heldout.formats.record import Member

_NAMED = 3  # of a dataset's namesakes


class Walk:
    def __init__(
        self, exported: Iterable[str], only: str | None, backlog: Backlog, tally: Tally
    ) -> None:
        """With `only`, a ciphertext's digest, the other datasets count as hidden."""
        self._listed = list(exported)
        self._hidden: dict[bytes, int] = {}  # by tag, the first event that was not audited
        self._only, self._backlog, self._tally = only, backlog, tally
        self._datasets: dict[str, Dataset | None] = {}
        self._ciphertexts: dict[str, str] = {}
        self._by_name: dict[str, set[str]] = defaultdict(set)  # ciphertexts, audited or not
        self._index = self._last_run = 0
        self._unseen = 0  # leaves since the last run began, each of which may begin another

    def add(self, leaf: bytes | Shown) -> bytes:
        """Returns the leaf's 64 bytes."""
        index, self._index = self._index, self._index + 1
        if isinstance(leaf, bytes):
            self._unseen += 1
            self._hidden.setdefault(leaf[:32], index)
            return leaf
        entry, documents = leaf
        if entry.event.terms not in self._datasets:
            self._datasets[entry.event.terms] = self._begin(entry, documents.get(Member.TERMS, b""))
        elif dataset := self._datasets[entry.event.terms]:
            self._number(entry)
            dataset.add(entry, documents)
        else:
            self._unseen += 1
        ciphertext = entry.event.ciphertext
        if self._ciphertexts.get(ciphertext) != entry.event.terms:
            self._hidden.setdefault(dataset_tag(ciphertext), index)
            misfiled = self._datasets[entry.event.terms] and ciphertext not in self._ciphertexts
            self._tally.require("complete", not misfiled, f"event {index} has another tag")
        return entry.leaf()

    def _begin(self, entry: Entry, envelope: bytes) -> Dataset | None:
        terms = entry.event.terms
        with suppress(EvidenceError):  # `Dataset` says what is wrong with them
            said = statements.terms_in(envelope)
            ciphertext = said.ciphertext
            if said.data.files:  # each home has an empty dataset named `public`
                self._by_name[_as_read(said.name)].add(ciphertext)
            if self._only not in (None, ciphertext):
                return None
            self._tally.require(
                "one-terms",
                self._ciphertexts.setdefault(ciphertext, terms) == terms,
                f"ciphertext {ciphertext} has two sets of terms, each with its own count of runs",
            )
        try:
            return Dataset(entry, envelope, self._backlog, self._tally)
        except EvidenceError as error:
            self._tally.fail("terms", f"dataset {terms[:16]}: {error}")
            return None

    def _number(self, entry: Entry) -> None:
        if entry.event.kind in FIRST and (run := entry.event.run):
            follows = 0 <= run - self._last_run - 1 <= self._unseen
            self._tally.require("run-numbers", follows, f"run {run} follows run {self._last_run}")
            self._last_run, self._unseen = run, 0

    def close(self) -> list[DatasetHistory]:
        """The backlog must have been finished."""
        for ciphertext, terms in self._ciphertexts.items():
            if (index := self._hidden.get(dataset_tag(ciphertext))) is not None:
                self._tally.fail("complete", f"event {index} of dataset {terms[:16]} is hidden")
        for terms in self._listed:
            fault = f"dataset {terms[:16]} is listed, but has no event"
            self._tally.require("terms", terms in self._datasets, fault)
        return [self._with_namesakes(d.close()) for d in self._datasets.values() if d]

    def _with_namesakes(self, dataset: DatasetHistory) -> DatasetHistory:
        others = sorted(self._by_name[_as_read(dataset.name)] - {dataset.ciphertext})
        if dataset.public or not others:
            return dataset
        note = (
            f"This export has {len(others) + 1} datasets of this name. Sealing the same data "
            "again starts a new count of runs and releases, so these may not be all of its runs. "
            f"See also sha256 {', '.join(others[:_NAMED])}{', ...' if others[_NAMED:] else '.'}"
        )
        return replace(dataset, namesakes=len(others), notes=[*dataset.notes, note])


def _as_read(name: str) -> str:
    """A name without the case, spaces and marks that a reader would overlook."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())) or name
