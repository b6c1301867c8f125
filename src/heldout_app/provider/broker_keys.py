"""Lets a provider trust the brokers that held the data's keys, without which no run verifies.

A dataset's terms name its broker's key by digest, and an evaluator whom the provider trusts has
signed them. So the operator, who supplies the key itself, can choose only its name.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from heldout import bundle, statements
from heldout.audit.reading import Reader
from heldout.errors import EvidenceError
from heldout.formats.export import MAX_LINE_BYTES
from heldout.formats.plan import Terms
from heldout.formats.record import Member
from heldout_app.home.home import Home
from heldout_app.progress import warn


def adopt_from_bundle(home: Home, path: Path) -> None:
    if home.is_providers:
        with suppress(EvidenceError):  # verifying it will say what is wrong
            _adopt(home, [bundle.read(path).content.get(Member.TERMS, b"")])


def adopt_from_export(home: Home, path: Path) -> None:
    if home.is_providers:
        _adopt(home, _terms_in(path))


def _terms_in(export: Path) -> Iterator[bytes]:
    # The reader ends with an error, as it is given no size. Judging the export is left to an audit.
    with export.open("rb") as file, suppress(EvidenceError):
        reader = Reader(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""))
        for leaf in reader.leaves(reader.header(), 2**53):
            if isinstance(leaf, tuple) and Member.TERMS in leaf[1]:
                yield leaf[1][Member.TERMS]


def _adopt(home: Home, envelopes: Iterable[bytes]) -> None:
    evaluators, named = home.trust.live().keys_of("evaluator"), set()
    for envelope in set(envelopes):
        with suppress(EvidenceError):
            named.add(statements.verified(Terms, envelope, evaluators).body.broker)
    named -= {key.public.id for key in home.trust.keys}
    if not named:
        return
    # The view is asked for afresh, since it shows a broker only once its evaluator has a run.
    for key in home.view.site_view().trust.keys:
        if key.role == "broker" and key.public.id in named:
            home.add_to_trust(key.model_copy(update={"replaces": []}))
            warn(
                f"added the broker that the evaluator's terms name to trust.toml: {key.name} "
                f"({key.public.id})."
            )
