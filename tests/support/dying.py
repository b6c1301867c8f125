"""`dying.py NOTES WHO ARGUMENT...` runs heldout, and kills it before and after each durable write.

It starts again at once, and passes each point that WHO has died at. NOTES gets a JSON line for each
death, each call of sbatch, and each event that the control plane acknowledged.
"""

import importlib
import json
import os
import re
import signal
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

from heldout.formats.record import Member
from heldout_cli import main
from heldout_control.client.connection import Connection
from heldout_control.client.remote import RemoteCourier
from heldout_control.database import Database
from heldout_control.scheduler.slurm_cli import SlurmCommands

# Opened now, because the courier touches the spool with another account's rights.
NOTES = os.open(sys.argv.pop(1), os.O_RDWR | os.O_APPEND)
WHO, COMMAND = sys.argv.pop(1), sys.argv[1]
OFFERED = set()  # the paths at which this life has asked for a model's key


def note(**fields):
    os.write(NOTES, json.dumps(fields).encode() + b"\n")


def point(when, what):
    ours = [f.name for f in traceback.extract_stack() if re.search("/heldout_c", f.filename)]
    name = f"{WHO}: {when} {re.sub('[0-9a-f]{32,}|[0-9]+', 'N', what)} in {'.'.join(ours[-3:])}"
    if json.dumps({"died": name}).encode() not in os.pread(NOTES, 1 << 20, 0):
        note(died=name)
        os.kill(os.getpid(), signal.SIGKILL)


def around(holder, name, describe=lambda *_, **__: None, returned=lambda *_, **__: None):
    real = getattr(holder, name)

    def wrapped(*arguments, **options):
        if what := describe(*arguments, **options):
            point("before", what)
        result = real(*arguments, **options)
        returned(result, *arguments, **options)
        if what:
            point("after", what)
        return result

    setattr(holder, name, wrapped)


def watch_commits():
    transaction, rows = Database.transaction, Database.rows

    @contextmanager
    def watched(db):
        with db._lock:
            if db._db.in_transaction:
                yield
                return
            db.writes, changes = {}, db._db.total_changes
            with transaction(db):
                yield
                if what := db._db.total_changes > changes and ", ".join(db.writes):
                    point("before", what)
            if what:
                point("after", what)

    def noted(db, query, *values):
        if query.startswith(("SELECT", "PRAGMA")):
            return rows(db, query, *values)
        with watched(db):
            db.writes[f"event {values[3]}" if "INTO events" in query else query[:22]] = None
            return rows(db, query, *values)

    Database.transaction, Database.rows = watched, noted


def request(_, method, path, body=None, *more, **options):
    kind = getattr(body, "kind", "")
    if Member.MODEL_REQUEST in getattr(body, "members", ()):
        OFFERED.add(path)
        kind = "for the model"
    elif path in OFFERED:
        kind = "after the model's"
    return method != "GET" and f"{method} {path} {kind}"


def acknowledged(kind):
    return lambda result, _, run, *more, **options: result and note(run=run, event=kind or more[0])


def key(answer, _, run, members):
    if answer and answer.wrapped_key:
        event = "model-released" if Member.MODEL_REQUEST in members else "released"
        note(run=run, event=event, key=answer.wrapped_key)


watch_commits()
around(os, "replace", lambda _, target: f"rename to {Path(target).name}")
around(Connection, "send", request)
around(SlurmCommands, "submit", lambda *_: "sbatch", lambda _, __, job: note(sbatch=job.nonce))
around(RemoteCourier, "claim", returned=acknowledged("submitting"))
around(RemoteCourier, "note", returned=acknowledged(None))
around(RemoteCourier, "close", returned=acknowledged("recorded"))
around(RemoteCourier, "request_key", returned=key)

# Imported once, so that each new life starts quickly.
main.cli.get_command(None, COMMAND)
importlib.import_module("heldout_control.service.server")
while child := os.fork():
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(status)
main.main()
