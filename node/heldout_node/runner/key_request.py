"""Asks a broker for a key, through the spool, and waits for its answer."""

import base64
from collections.abc import Callable
from dataclasses import dataclass

from heldout.crypto import age
from heldout.encoding import read_json, sha256
from heldout.errors import EvidenceError, ReasonError
from heldout.formats.exchange import Exchange
from heldout.formats.node import Answer
from heldout_node.runner.hardware import Hardware
from heldout_node.runner.watchdog import Watch
from heldout_node.spool_pipe import SpoolPipe

KEY_SECONDS = 600


@dataclass
class Asking:
    """One key's exchange so far. Its digests go into the run statement."""

    exchange: Exchange
    request: str | None = None
    release: str | None = None
    tpm_answer: str | None = None

    def key(
        self, signed: Callable[[str], bytes], pipe: SpoolPipe, watch: Watch, hardware: Hardware
    ) -> str:
        """Return the key. `signed` gives the request for a recipient. Raises ReasonError."""
        identity = age.generate_identity()
        request = signed(age.recipient_of(identity))
        self.request = sha256(request)
        watch.stored(lambda: pipe.put(self.exchange.request, request))
        watch.renew_spool_time()

        def answered() -> Answer | None:
            try:
                return Answer.parse(read_json(pipe.message(self.exchange.answer) or b""))
            except EvidenceError:
                return None

        answer = watch.until(answered, KEY_SECONDS, "key-timeout")
        if answer.wrapped_key is None:
            raise ReasonError("key-refused")
        try:
            for_job, self.tpm_answer = hardware.unwrapped(base64.b64decode(answer.wrapped_key))
            key = age.decrypt(identity, for_job).decode()
        except (EvidenceError, ValueError):
            raise ReasonError("spool-error", "the broker's answer was changed") from None
        self.release = sha256(answer.statement.encode())
        return key
