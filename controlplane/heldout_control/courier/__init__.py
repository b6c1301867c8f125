"""The courier: carries runs between control plane, scheduler and spool, until each has a record.

Its journal is the ledger. It keeps nothing else that matters, so another can take over at any step.
`loop` goes over the open runs, and `run_driver` takes one of them a step further: `submission`,
`key_exchange`, then `collect`. `decisions` says which step is due, in pure functions.
"""

from heldout_control.courier.loop import Courier
from heldout_control.courier.run_context import job_seconds

__all__ = ["Courier", "job_seconds"]
