"""One call: admit a request, pass it to the model, and pass the reply back."""

import contextlib
from time import monotonic

from . import framing
from .framing import Body, Reply, Request
from .link import ModelLink
from .notes import Notes
from .peer import Fault, Peer
from .refusals import counted_as, write_refusal
from .settings import Settings
from .tally import Entry, Tally

# Bodies up to this size pass whole or not at all. A small chunked request thereby gains a
# Content-Length, which simple servers need. Larger bodies are streamed.
HELD_BYTES = 64 * 1024
_REFUSAL_SECONDS = 5.0
_STREAM_END_SECONDS = 0.25
_UNKNOWN, _ENDED = framing.OpenBody(), framing.SizedBody(0)  # Shared, and so never read from.


class Call:
    """Made before its request comes, while nobody waits."""

    def __init__(
        self, settings: Settings, tally: Tally, notes: Notes, harness: Peer, link: ModelLink
    ) -> None:
        self._settings, self._tally, self._notes = settings, tally, notes
        self._harness, self._link = harness, link
        self._most_bytes = settings.body_bytes
        self._deadline = 0.0
        self._request: Request | None = None
        self._body: Body = _UNKNOWN  # The request's.
        self._entry = Entry()
        self._keep_alive = False
        self._replying = False

    def serve(self, may_keep_alive: bool) -> bool:
        """Serve the harness's next request; True if its connection can carry another."""
        self._deadline = monotonic() + self._settings.call_seconds
        try:
            self._request = request = self._harness.read_request(self._deadline)
            self._keep_alive = may_keep_alive and request.keep_alive
            self._admit(request)
            self._forward(request, self._read_start(request))
        except Fault as fault:
            self._account_for(fault)
            # Inside a reply, closing early is the only way left to say that it is incomplete.
            return not self._replying and not fault.hung_up and self._refuse(fault)
        return self._keep_alive

    def _admit(self, request: Request) -> None:
        routed = request.method + b" " + request.target in self._settings.routes
        if not routed or (request.length or 0) > self._most_bytes:
            self._body = framing.request_body(request)  # which `_refuse` may skip
            raise Fault("harness", "too_large" if routed else "route")

    def _read_start(self, request: Request) -> bytes:
        whole = None if request.expects_continue else self._harness.take_whole(request.length)
        if whole is not None:
            self._body = _ENDED
            return whole
        self._body = framing.request_body(request)
        if request.expects_continue and not self._body.done:
            self._harness.send(framing.CONTINUE, self._deadline)
        start = b""
        while not self._body.done and len(start) <= HELD_BYTES:
            start += self._harness.read_body(self._body, self._deadline)
            if len(start) > self._most_bytes:
                raise Fault("harness", "too_large")
        return start

    def _forward(self, request: Request, start: bytes) -> None:
        entry = self._entry
        if not self._link.connected:  # It may have given up while it waited for a slot.
            self._harness.require_present()
        if not self._tally.begin(entry):
            raise Fault("harness", "budget")
        model = self._link.take(self._deadline)
        try:
            self._pass_request(request, start, model, entry)
        except Fault as fault:
            # A server may answer, say with its own 413, and close without reading the rest.
            if (fault.side, fault.cause) != ("model", "closed"):
                raise
            self._keep_alive = self._keep_alive and self._body.done
        reply = model.read_reply(request.method, self._deadline)
        self._pass_reply(reply, request.modern, model, entry)
        if reply.keep_alive:
            self._link.keep()
        else:
            self._link.drop()

    def _pass_request(self, request: Request, content: bytes, model: Peer, entry: Entry) -> None:
        body = self._body
        length = len(content) if body.done else request.length
        head = framing.write_request(request, self._settings.port, length)
        while True:
            if entry.request.size + len(content) > self._most_bytes:
                raise Fault("harness", "too_large")
            framed = framing.write_chunk(content, body.done) if length is None else content
            try:
                model.send(head + framed, self._deadline)
            finally:
                entry.request.add(content)  # After sending, while the model is at work.
            if body.done:
                return
            head, content = b"", self._harness.read_body(body, self._deadline)

    def _pass_reply(self, reply: Reply, may_chunk: bool, model: Peer, entry: Entry) -> None:
        whole = model.take_whole(reply.length) if reply.has_body else None
        body = framing.reply_body(reply) if whole is None else _ENDED
        chunked = may_chunk and reply.has_body and reply.length is None
        head = framing.write_reply(reply, chunked, self._keep_alive)
        content = self._read_reply_start(reply, body, model) if whole is None else whole
        while True:
            if entry.reply.size + len(content) > self._most_bytes:
                raise Fault("model", "too_large")
            if not self._tally.spend_reply_bytes(len(head) + len(content)):
                raise Fault("model", "budget")
            entry.reply.add(content)
            if body.done:
                # Before the last byte leaves: a harness that has its reply has been counted.
                self._tally.end(entry, reply.status)
            self._replying = True
            framed = framing.write_chunk(content, body.done) if chunked else content
            self._harness.send(head + framed, self._deadline)
            if body.done:
                return
            head, content = b"", self._read_reply_piece(body, model)

    def _read_reply_piece(self, body: Body, model: Peer) -> bytes:
        try:
            return model.read_body(body, self._deadline)
        except Fault as fault:
            if not fault.hung_up:
                raise
            # A client may leave at a stream's last event, just before the body's end. That call
            # was answered.
            self._keep_alive = False
            model.watch(None)
            deadline = min(self._deadline, monotonic() + _STREAM_END_SECONDS)
            with contextlib.suppress(Fault):
                while not model.read_body(body, deadline):
                    if body.done:
                        return b""
            raise

    def _read_reply_start(self, reply: Reply, body: Body, model: Peer) -> bytes:
        """All of a small reply of known length; of any other, what came with its head."""
        if reply.has_body and (reply.length or 0) > self._most_bytes:
            raise Fault("model", "too_large")
        start = model.read_body(body, self._deadline, wait=False)
        if not body.done:
            model.acknowledge()
        while not body.done and reply.length is not None and reply.length <= HELD_BYTES:
            start += model.read_body(body, self._deadline)
        return start

    def _account_for(self, fault: Fault) -> None:
        forwarded = self._entry.number > 0
        if forwarded:
            self._link.drop()
            self._tally.end(self._entry)
        if refusal := counted_as(fault, forwarded):
            self._tally.count(refusal)
        self._notes.add(fault, self._request, self._replying)

    def _refuse(self, fault: Fault) -> bool:
        keep_alive = self._keep_alive and (self._body.done or self._can_skip_body(fault))
        with_body = self._request is None or self._request.method != b"HEAD"
        refusal = write_refusal(fault, with_body, keep_alive)
        with contextlib.suppress(Fault):
            self._harness.send(refusal, monotonic() + _REFUSAL_SECONDS)
            while keep_alive and not self._body.done:
                self._harness.read_body(self._body, self._deadline)
            return keep_alive
        return False

    def _can_skip_body(self, fault: Fault) -> bool:
        """A refused route should not cost the connection, if its body is short and on its way."""
        request = self._request
        if fault.cause != "route" or request is None or request.expects_continue:
            return False
        return request.length is not None and request.length <= HELD_BYTES
