"""The courier: carries runs between control plane, scheduler and spool, until each has a record.

Its journal is the ledger. It keeps nothing else that matters, so another can take over at any step.
`loop` goes over the open runs, and `errand` takes one of them a step further: `submission`,
`keying`, then `closing`.
"""

from heldout_control.courier.case import job_seconds
from heldout_control.courier.loop import Courier

__all__ = ["Courier", "job_seconds"]
