"""The registered datasets and offers: whose each is, and whether its key may go out again."""

from heldout import statements
from heldout.crypto.keys import PublicKey
from heldout.encoding import sha256
from heldout.errors import InputError, ReasonError
from heldout.formats.ledger import RESUMPTION
from heldout.formats.offer import PROVIDER, Offer
from heldout.formats.plan import Resumption, Terms
from heldout.formats.record import Member, Stop
from heldout_control.interface import DatasetView, NotFound
from heldout_control.keys.broker import Broker
from heldout_control.ledger.log import Ledger
from heldout_control.ledger.runs import Runs
from heldout_control.site import CurrentTrust


class Datasets:
    """An `owner` is an evaluator's or a provider's key id. None may see them all."""

    def __init__(self, ledger: Ledger, broker: Broker, trust: CurrentTrust) -> None:
        self._ledger, self._db, self._broker, self._trust = ledger, ledger.db, broker, trust

    def register(self, envelope: bytes, data_key: bytes | None, owner: str | None) -> DatasetView:
        kind = statements.kind_of_terms(envelope)
        terms = statements.verified(kind, envelope, self._keys(kind, owner))
        # In an embedded home the one broker is the provider's too, and holds the key already.
        ours = self._broker.answers_for(terms.body.broker) and not (kind is Offer and owner is None)
        if not ours == (terms.body.key_holder == "operator") == (data_key is not None):
            raise InputError("the terms' broker and key holder do not match where the key goes.")
        if not self._trust().live().brokers(terms.body.broker):
            raise InputError("the terms name a broker that is not trusted here. Join again.")
        if data_key:
            self._broker.hold(envelope, data_key)
        with self._db.transaction():
            query = "SELECT terms FROM datasets WHERE ciphertext = ?"
            known = self._db.one(query, terms.body.ciphertext)
            if known is None:
                row = (terms.digest, terms.body.ciphertext, terms.signer.id)
                self._db.rows("INSERT INTO datasets VALUES (?, ?, ?, 0, 'open')", *row)
                self._ledger.append("registered", terms.digest, None, {Member.TERMS: envelope})
            elif known != terms.digest:
                raise InputError("this ciphertext has other terms already. Seal the data again.")
        return self.by_terms(terms.digest)

    def _keys(self, kind: type[Terms], owner: str | None) -> list[PublicKey]:
        listed = self._trust().live().keys_of(statements.owners_role(kind))
        return [key for key in listed if owner in (key.id, None)]

    def _select(self, where: str, owner: str | None, *values: object) -> list[DatasetView]:
        query = f"""SELECT terms, releases, standing FROM datasets
            WHERE {where} AND owner = coalesce(?, owner) ORDER BY rowid"""
        views = []
        for digest, releases, standing in self._db.rows(query, *values, owner):
            envelope = self._ledger.document(digest)
            said = statements.terms_in(envelope).model_dump(
                include={"name", "ciphertext", "key_holder", "max_runs"}
            )
            latest = "SELECT sequence FROM runs WHERE terms = ? AND nonce > '' ORDER BY run DESC"
            sequence = int((self._db.one(f"{latest} LIMIT 1", digest) or "0").split()[-1])
            counted = {"releases": releases, "sequence": sequence, "standing": standing}
            views.append(DatasetView(terms=digest, envelope=envelope, **said, **counted))
        return views

    def all(self, owner: str | None = None) -> list[DatasetView]:
        return self._select("1", owner)

    def by_terms(self, terms: str, owner: str | None = None) -> DatasetView:
        return self._only(self._select("terms = ?", owner, terms))

    def by_ciphertext(self, ciphertext: str, owner: str | None = None) -> DatasetView:
        return self._only(self._select("ciphertext = ?", owner, ciphertext))

    def offer(self, terms: str) -> DatasetView:
        """Whoever holds an offer's file may ask about it."""
        found = [view for view in self._select("terms = ?", None, terms) if _noun(view) == "offer"]
        if not found:
            raise NotFound(
                "that offer is not registered here. It was changed, or made for another control "
                "plane. Ask its provider for the file again."
            )
        return found[0]

    @staticmethod
    def _only(found: list[DatasetView]) -> DatasetView:
        if not found:
            raise NotFound("that dataset is not registered here. Seal it first.")
        return found[0]

    def owner(self, terms: str) -> str:
        return str(self._db.one("SELECT owner FROM datasets WHERE terms = ?", terms))

    def count(self, terms: str, releases: int) -> None:
        query = "UPDATE datasets SET releases = max(releases, ?) WHERE terms = ?"
        self._db.rows(query, releases, terms)

    def revoke(self, terms: str) -> None:
        """Destroy the key, log that, and stop the open runs, which then collect no key.

        The key goes first, so that no ledger says `revoked` while it lives.
        """
        self._broker.destroy(terms)
        with self._db.transaction():
            if self.by_terms(terms).standing != "revoked":
                self._stand(terms, "revoked")
                self._ledger.append("revoked", terms, None)
            query = """SELECT run FROM runs LEFT JOIN offered_runs USING (run)
                WHERE outcome IS NULL AND ? IN (terms, offer)"""
            stop = Stop(reason=f"{_noun(self.by_terms(terms))}-revoked")
            for (number,) in sorted(self._db.rows(query, terms)):
                Runs(self._ledger).drop_keys(number)
                Runs(self._ledger).note(number, "stopping", stop=stop)

    def freeze_all(self) -> None:
        with self._db.transaction():
            for dataset in self.all():
                self._ledger.append("restored", dataset.terms, None)
                if dataset.standing == "open":
                    self._stand(dataset.terms, "frozen")

    def resume(self, terms: str, envelope: bytes) -> None:
        """The owner says how many releases there truly were. That can only raise the count."""
        keys = self._keys(statements.kind_of_terms(self._ledger.document(terms)), self.owner(terms))
        said = statements.verified(Resumption, envelope, keys).body
        if said.terms != terms:
            raise InputError("the resumption is of another dataset.")
        known, releases = self._broker.releases(terms), said.releases
        with self._db.transaction():
            dataset = self.by_terms(terms)
            if dataset.standing == "revoked":
                raise InputError("the dataset was revoked, and has no key. Seal the data again.")
            if releases < (known := max(known, dataset.releases)):
                raise InputError(f"{known} releases are known already. Give that many or more.")
            logged = "SELECT 1 FROM documents WHERE digest = ?"
            if dataset.standing == "frozen" or not self._db.one(logged, sha256(envelope)):
                self._stand(terms, "open")
                self.count(terms, releases)
                self._ledger.append("resumed", terms, None, {RESUMPTION: envelope}, count=releases)

    def _stand(self, terms: str, standing: str) -> None:
        self._db.rows("UPDATE datasets SET standing = ? WHERE terms = ?", standing, terms)


def check_standing(dataset: DatasetView) -> None:
    if dataset.standing != "open":
        raise ReasonError(f"{_noun(dataset)}-{dataset.standing}")


def _noun(dataset: DatasetView) -> str:
    return "offer" if dataset.key_holder == PROVIDER else "dataset"
