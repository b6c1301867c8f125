"""Real software TPMs, and runs whose node has one. A real broker answers each key request."""

import base64
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import event_logs
from forge import KEYS, Forged, frozen_run
from heldout import statements
from heldout.crypto import age, dsse
from heldout.encoding import canonical, sha256
from heldout.errors import ReasonError
from heldout.formats.node import Denial, Release
from heldout.formats.record import Job, Member
from heldout.tpm import endorsement, quotes, wrapping
from heldout_control.interface import KeyCase
from heldout_control.keys.broker import Broker
from heldout_node import tpm_tools
from heldout_node.root import attest
from heldout_node.runner.hardware import Hardware
from heldout_node.setup import tpm_identity
from heldout_simulate.lab import tpm

MAKER = tpm.Maker(KEYS["tpm-maker"])
KEY = b"the data key"


def b64(data):
    return base64.b64encode(data).decode()


def tools_environment():
    """Variables with which swtpm and tpm2-tools run from the cache."""
    root = tpm.fetch()
    [libraries] = root.glob("usr/lib/*-linux-*")
    return {
        "PATH": f"{root}/usr/bin:/usr/bin:/bin",
        "LD_LIBRARY_PATH": f"{libraries}:{libraries}/swtpm",
    }


@contextmanager
def tools_from_the_cache():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tpm_tools, "ENVIRONMENT", tools_environment())
        yield


class Chip(ExitStack):
    """A TPM in a machine that has booted. Leaving the context switches it off."""

    def __init__(self, folder, maker=MAKER):
        super().__init__()
        self.folder = folder
        tpm.manufacture(folder / "state", maker)
        self.boot()
        self.identity = tpm_identity.prepare(self.tcti)
        self.fingerprint = endorsement.read(base64.b64decode(self.identity.endorsement)).fingerprint

    def call(self, line):
        return tpm_tools.call(self.tcti, self.folder, line)

    def boot(self, **parts):
        self.close()
        self.tcti = self.enter_context(tpm.running(self.folder / "state"))
        self.events = event_logs.boot(**parts)
        self.call("pcrextend " + " ".join(f"{e[0]}:sha256={sha256(e[3])}" for e in self.events))

    def quote(self, digest):
        return attest.quote(self.tcti, self.folder, digest)

    def unwrapped(self, key):
        return Hardware(tcti=self.tcti, scratch=self.folder).unwrapped(key)


class OnChip(Forged):
    """A run on a node with this TPM, or with None, for terms that require `tpm`.

    `refusal` is an honest broker's, and `key` is what the node could open of its answer. The bundle
    goes on as if a dishonest broker had released the key anyway.

    Further hooks: `enrolled` (the site's statement) and `quote` (the prolog's). `log` is the
    event log's bytes, and `meanwhile` is called between the key's release and the receipt.
    """

    def __init__(self, chip, *, log=None, meanwhile=lambda: None, terms=(), trust=(), **hooks):
        self._chip, self._event_log, self._meanwhile = chip, log, meanwhile
        self._identity, self._challenge, self._answers = age.generate_identity(), None, []
        self.refusal = self.key = None
        super().__init__(
            frozen_run(2),
            versions={"terms": 2},
            terms={"require": ["tpm"], "key_holder": "evaluator"} | dict(terms),
            trust={"tpm_roots": [MAKER.root.model_dump()]} | dict(trust),
            **hooks,
        )

    def _attested(self, prolog):
        fields = {"recipient": age.recipient_of(self._identity)}
        if self._chip:
            certificate = sha256(self.members[Member.CERTIFICATE])
            said = {"certificate": certificate, "issuers": [], **self._chip.identity.model_dump()}
            said = self._hooked("enrolled", said)
            statement = dsse.statement("node-tpm", {"certificate": said["certificate"]}, said, 2)
            signed = dsse.sign(KEYS[self._signers.get("enrolled", "site")], statement)
            quote = self._hooked("quote", self._chip.quote(prolog))
            shown = {"tpm": signed.decode(), "quote": quote}
            self._hooks["attestation"] = shown | self._hooks.get("attestation", {})
            log = self._event_log or event_logs.log_of(self._chip.events)
            fields["event_log"] = b64(log)
        return super()._attested(prolog) | fields

    def _sign(self, name, **fields):
        if name == "release":
            self._ask_broker()
            fields["tpm_challenge"] = self._challenge
        if name == "run":
            fields["tpm_answers"] = self._answers
        if name == "receipt" and self._chip:
            self._meanwhile()
            fields["quote"] = self._chip.quote(
                sha256(canonical(self._real.says(Member.RECEIPT) | fields))
            )
        return super()._sign(name, **fields)

    def _ask_broker(self):
        terms = self.members[Member.TERMS]
        job = Job.parse(self._real.says(Member.RECORD)["job"])
        with tempfile.TemporaryDirectory() as folder:
            storage = age.generate_identity()
            broker = Broker(Path(folder, "db"), lambda: KEYS["broker"], lambda: self.trust, storage)
            broker.hold(terms, age.encrypt(broker.recipient, KEY))
            case = {"run": 1, "terms": sha256(terms), "job": job, "releases": 0}
            said = broker.decide(KeyCase(broker=broker.id, members=self.members, **case))
            wrapped = broker._db.one("SELECT wrapped_key FROM answers")
        if wrapped:
            self._challenge = statements.unverified(Release, said).tpm_challenge
            self.wrapped = base64.b64decode(wrapped)
            self._open(self.wrapped)
            return
        denial = statements.unverified(Denial, said)
        self.refusal = f"{denial.reason}: {denial.detail}"
        if self._chip:
            own = self._chip.identity
            wrapped, self._challenge = wrapping.wrap(
                b"",
                endorsement.read(base64.b64decode(own.endorsement)).key,
                quotes.attestation_key(base64.b64decode(own.attestation_key)).name,
            )
            self._answers = [self._chip.unwrapped(wrapped)[1]]

    def _open(self, wrapped):
        try:
            for_job, answer = self._chip.unwrapped(wrapped) if self._chip else (wrapped, None)
        except ReasonError:
            return
        self.key, self._answers = age.decrypt(self._identity, for_job), [answer] if answer else []
