"""Which checkpoint the control plane shows, and what finding it costs."""

from heldout.crypto.keys import PrivateKey
from heldout.formats.trust import Trust, TrustedKey
from heldout_control.ledger.cosignatures import Cosignatures
from heldout_control.ledger.log import Ledger


def test_the_best_checkpoint_is_found_without_reading_every_cosignature(tmp_path):
    ledger, steps = Ledger(tmp_path / "ledger", "log", PrivateKey.generate()), []
    keys = [TrustedKey(role="witness", name=n, key=PrivateKey.generate().public.text) for n in "ab"]
    cosignatures = Cosignatures(ledger, lambda: Trust(version=1, keys=keys))
    with ledger.db.transaction():
        for size in range(1, 501):
            ledger.append("restored", "0" * 64, None, ciphertext="0" * 64)
            for key in keys[: (size < 500) + (size < 498)]:
                row = (size, f"{key.name} {key.key}", key.name, b"")
                ledger.db.rows("INSERT INTO cosignatures VALUES (?, ?, ?, ?)", *row)
    assert [cosignatures.best(covering)[0] for covering in (497, 498, 500)] == [497, 499, 500]
    ledger.db._db.set_progress_handler(lambda: steps.append(1), 1)
    assert cosignatures.best(0)[0] == 497
    assert len(steps) < 1000
