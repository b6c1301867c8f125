"""Opening sealed results."""

import io

import pytest

from heldout import sealing
from heldout.errors import EvidenceError


def test_results_with_another_digest_leave_nothing_behind(tmp_path):
    (tmp_path / "item").write_text("text")
    file = io.BytesIO()
    sealed = sealing.seal(tmp_path / "item", file)
    with pytest.raises(EvidenceError, match="not the results that were verified"):
        sealing.open_results(sealed.key, io.BytesIO(file.getvalue()), "0" * 64, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["item"]
    sealing.open_results(sealed.key, io.BytesIO(file.getvalue()), sealed.digest, tmp_path / "out")
    assert (tmp_path / "out/item").read_text() == "text"
