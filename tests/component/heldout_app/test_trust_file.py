"""`heldout trust` on a file, with no home."""

import os
import subprocess
import sys

import pytest
import tomlkit

from evaluator_rig import User
from heldout.crypto.keys import PrivateKey
from heldout_app.auditor.bundle_checks import read_trust

KEY, OTHER = PrivateKey.generate(), PrivateKey.generate().public


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path)
    user.trust = tmp_path / "t.toml"
    user.edit = lambda status, *more: user.says(status, "trust", *more, "--trust", user.trust)
    user.edit(0, "add", "operator", "op", OTHER.text)
    return user


@pytest.mark.parametrize("form", ["text", "words", "pem", "ssh-file"])
def test_each_form_of_a_key(user, form):
    (user.folder / "pem").write_bytes(KEY.public.pem())
    (user.folder / "ssh-file").write_text(f"{KEY.public.text} a comment\r\n", encoding="utf-16")
    given = {"text": [KEY.public.text], "words": KEY.public.text.split()}.get(form, [form])
    for _ in range(2):
        assert KEY.public.id in user.edit(0, "add", "witness", "w", *given)
    assert read_trust(user.trust).keys_of("witness") == [KEY.public]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (("add", "operator", "x", "secret.key"), "private key"),
        (("revoke", "secret.key", "--all"), "private key"),
        (("add", "operator", "x", "two.pub"), "not one Ed25519"),
        (("add", "operator", "x", KEY.public.id), "not one Ed25519"),
        (("add", "broker", "x", OTHER.text), "as operator op"),
        (("add", "operator", "a b", KEY.public.text), "name"),
        (("add", "site", "x", KEY.public.text), "--kind"),
        (("add", "operator", "x", KEY.public.text, "--kind", "lab"), "--kind is for a site"),
        (("revoke", "op"), "--keep-until"),
        (("revoke", "op", "--all", "--keep-until", "two.pub"), "either"),
        (("revoke", "po", "--all"), "no key or file has the name"),
        (("require-witnesses", 1), "trust add witness"),
    ],
)
def test_a_refused_edit_changes_nothing(user, arguments, why):
    (user.folder / "secret.key").write_bytes(KEY.pem())
    (user.folder / "two.pub").write_bytes(KEY.public.pem() + OTHER.pem())
    before = user.trust.read_bytes()
    said = user.edit(2, *arguments)
    assert why in said and KEY.pem().split(b"\n")[1].decode() not in said
    assert user.trust.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_line_ends_mode_and_links_stay(user, encoding):
    real, lines = user.folder / "real.toml", ["# café", "version = 1 # one", "keys = []", "# end"]
    real.write_bytes("\r\n".join(lines).encode(encoding))
    real.chmod(0o600)
    user.trust.unlink()
    user.trust.symlink_to(real)
    user.edit(0, "add", "witness", 'w"\\', KEY.public.text)
    for count in (1, 0, 1):
        user.edit(0, "require-witnesses", count)
        assert read_trust(real).witnesses == count
    assert "too few witnesses" in user.edit(0, "revoke", 'w"\\', "--all")
    assert {"# café", "version = 1 # one", "# end"} < set(real.read_bytes().decode().split("\r\n"))
    assert real.stat().st_mode & 0o777 == 0o600
    assert "was revoked" in user.edit(2, "add", "witness", "again", KEY.public.text)
    assert "revoked; counts nowhere" in user.edit(0, "show")


def test_entries_stay_in_their_order_beside_their_comments(user):
    user.edit(0, "add", "site", "hpc", KEY.public.text, "--kind", "centre")
    user.trust.write_text(user.trust.read_text() + "# from the witness, by post\n")
    for name in ("w1", "w2"):
        before = user.trust.read_text()
        user.edit(0, "add", "witness", name, PrivateKey.generate().public.text)
        assert user.trust.read_text().startswith(before)
    before = user.trust.read_text()
    user.edit(0, "require-witnesses", 2)
    assert user.trust.read_text().replace("witnesses = 2\n", "") == before


def test_an_inline_list_is_extended(user):
    text = f'version = 1\nkeys = [{{role = "operator", name = "op", key = "{OTHER.text}"}}]\n'
    user.trust.write_text(text)
    user.edit(0, "add", "witness", "w", KEY.public.text)
    assert user.trust.read_text().startswith(text.removesuffix("]\n"))
    assert read_trust(user.trust).keys_of("witness") == [KEY.public]


def test_an_edit_that_would_not_say_what_was_meant_is_not_saved(user, monkeypatch):
    before = user.trust.read_text()
    monkeypatch.setattr(tomlkit.TOMLDocument, "as_string", lambda document: before)
    assert "by hand" in user.edit(2, "add", "witness", "w", KEY.public.text)
    assert user.trust.read_text() == before


def test_a_site_added_by_hand_is_confirmed_and_may_have_two_keys(user):
    user.edit(0, "add", "site", "hpc", KEY.public.text, "--kind", "centre")
    user.trust.write_text(user.trust.read_text() + "unconfirmed = true\n")
    second = PrivateKey.generate().public
    assert "different kinds" in user.edit(2, "add", "site", "hpc", second.text, "--kind", "lab")
    for key in (KEY.public, second):
        user.edit(0, "add", "site", "hpc", key.text)
    assert [site.unconfirmed for site in read_trust(user.trust).sites] == [False, False]
    assert second.id in user.edit(2, "revoke", "hpc", "--all")


def test_it_needs_neither_a_home_nor_unix_nor_the_control_plane(user):
    hide = "import sys; sys.modules.update(fcntl=None, heldout_control=None, fastapi=None)"
    command = [sys.executable, "-c", f"{hide}; import heldout_cli.main as m; m.main()", "trust"]
    command += ["--trust", user.trust, "revoke", OTHER.id, "--all"]
    subprocess.run(command, check=True, env=os.environ | {"HELDOUT_HOME": str(user.home)})
    assert not read_trust(user.trust).counts(OTHER.id)
    assert "--trust FILE" in user.says(2, "trust", "show")
