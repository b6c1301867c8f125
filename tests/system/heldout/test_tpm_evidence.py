"""Broker and verifier, given evidence from real software TPMs with one thing wrong."""

import base64
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

import event_logs
from forge import KEYS, OTHER, lacking
from heldout.encoding import sha256
from heldout.errors import EvidenceError, ReasonError
from heldout.formats.record import Member
from heldout.tpm import boot_values, endorsement, event_log, wrapping
from heldout.verdict.requirements import Demands
from heldout.verdict.verifier import first_failed
from heldout_cli.output import verdict_text
from heldout_node import tpm_tools
from heldout_simulate.lab.tpm import Maker
from tpm_rig import KEY, MAKER, Chip, OnChip, b64, tools_environment, tools_from_the_cache

MEASURED = {"require": ["measured-boot"]}


@pytest.fixture(scope="module")
def chip(tmp_path_factory):
    with tools_from_the_cache(), Chip(tmp_path_factory.mktemp("tpm")) as running:
        yield running


@pytest.fixture(scope="module")
def other(chip, tmp_path_factory):
    """Another TPM of the same maker."""
    with Chip(tmp_path_factory.mktemp("other-tpm")) as running:
        yield running


def reference(name="good", site="lab", **parts):
    events = event_log.parse(event_logs.log_of(event_logs.boot(**parts)))
    return {"site": site, "name": name, **boot_values.of(events)}


def refused(run, reason, check, words):
    """No honest broker gives the key, and no verifier accepts the run if another did."""
    assert run.key is None
    assert run.refusal.startswith(f"{reason}: ") and words in run.refusal, run.refusal
    verdict = run.verdict()
    failed = first_failed(verdict.checks)
    assert (verdict_text.status(verdict), verdict.properties, failed.id) == (4, [], check)
    assert words in failed.detail


def lacks(run, words):
    refused(run, "property-missing", "properties", words)


def test_a_run_that_requires_a_tpm_gets_its_key_and_verifies(chip):
    run = OnChip(chip)
    verdict = run.verdict(Demands(properties=["tpm"]))
    assert (run.key, verdict.outcome, verdict.properties) == (KEY, "succeeded", ["tpm"])
    assert verdict.endorsement_key == chip.fingerprint
    text = " ".join(verdict_text.whole(verdict).split())
    for words in ("properties: tpm", "some TPM of that maker", "on the word of the broker"):
        assert words in text
    unmet = first_failed(run.verdict(Demands(properties=["measured-boot"])).checks)
    assert (unmet.id, "no reference values" in unmet.detail) == ("required-measured-boot", True)


def test_only_that_tpm_opens_the_wrapped_key(chip, other):
    wrapped = OnChip(chip).wrapped
    with pytest.raises(ReasonError, match=r"tpm-failed.*activatecredential"):
        other.unwrapped(wrapped)
    with pytest.raises(EvidenceError, match="it was changed"):
        chip.unwrapped(wrapped[:-1] + bytes([wrapped[-1] ^ 1]))
    for _ in range(5):  # more than a TPM has room for, if a failure left its session behind
        with pytest.raises(ReasonError, match="activatecredential"):
            other.unwrapped(wrapped)


def test_a_node_without_a_tpm_gets_no_key():
    lacks(OnChip(None), "the node showed no TPM")


def test_a_tpm_from_an_untrusted_root_gets_no_key(chip):
    stranger = Maker(KEYS["another-maker"]).root.model_dump()  # of the same name
    lacks(OnChip(chip, trust={"tpm_roots": [stranger]}), "root is not trusted")
    elsewhere = MAKER.root.model_dump() | {"site": "elsewhere"}
    lacks(OnChip(chip, trust={"tpm_roots": [elsewhere]}), "no TPM root for site lab")


def test_an_untrusted_tpm_serves_terms_that_require_none(chip):
    run = OnChip(chip, terms={"require": []}, trust={"tpm_roots": []})
    assert (run.key, run.verdict().outcome, run.verdict().properties) == (KEY, "succeeded", [])
    run.trust = run.trust.model_copy(update={"tpm_roots": [MAKER.root]})  # as an auditor's may
    assert run.verdict().properties == ["tpm"]


@pytest.mark.parametrize("change", [{"job": "99"}, {"boot": "another"}])
def test_a_quote_from_another_job_or_boot_gets_no_key(chip, change):
    earlier = OnChip(chip, prolog=change)
    quote = chip.quote(sha256(earlier.members[Member.PROLOG]))
    refused(OnChip(chip, quote=quote), "bad-key-request", "key-request", "another statement, job")


def test_a_nodes_files_on_another_node_get_no_key(chip, other):
    copied = OnChip(other, enrolled=chip.identity.model_dump())
    refused(copied, "bad-key-request", "key-request", "not signed by the TPM that the site")
    own_word = OnChip(other, signers={"enrolled": "node"})
    refused(own_word, "bad-key-request", "key-request", "not trusted for this")
    neighbours = OnChip(other, enrolled={"certificate": OTHER})
    refused(neighbours, "bad-key-request", "key-request", "for another node")


def test_the_sites_key_and_another_tpm_of_the_maker_get_nothing_from_pinning_terms(chip, other):
    """The forger signs as site and operator. The broker is the evaluator's."""
    pinned = {"require": [], "endorsement_keys": [chip.fingerprint]}
    assert OnChip(other).key == KEY  # which is why there are pins
    lacks(OnChip(other, terms=pinned), "is not pinned in the terms")
    genuine = OnChip(chip, terms=pinned)
    assert genuine.key == KEY
    assert "some TPM of that maker" not in str(genuine.verdict().not_established)

    # The pinned TPM's certificate is public, so they can show it beside their own attestation key.
    posing = OnChip(other, terms=pinned, enrolled={"endorsement": chip.identity.endorsement})
    assert (posing.refusal, posing.key) == (None, None)
    with pytest.raises(ReasonError):  # not even if they may ask the pinned TPM
        chip.unwrapped(posing.wrapped)
    verdict = posing.verdict()
    assert (verdict.reason, verdict.metrics, verdict.properties) == ("tpm-failed", {}, [])


def test_a_trust_files_pins_bind_its_site_alone(chip, other):
    pins = {"endorsement_keys": [{"site": "lab", "key": chip.fingerprint}]}
    lacks(OnChip(other, trust=pins), "is not pinned in the trust file")
    assert OnChip(chip, trust=pins).key == KEY
    elsewhere = {"endorsement_keys": [{"site": "elsewhere", "key": chip.fingerprint}]}
    assert OnChip(other, trust=elsewhere).key == KEY


def test_a_key_that_was_not_wrapped_for_the_tpm_does_not_verify(chip):
    failed = first_failed(OnChip(chip, release={"tpm_challenge": None}).verdict().checks)
    assert (failed.id, "did not wrap" in failed.detail) == ("properties", True)


@pytest.mark.parametrize(
    ("hooks", "reason"),
    [
        ({"run": {"tpm_answers": [OTHER]}}, "tpm-failed"),
        ({"receipt": {"quote": None}}, "tpm-failed"),
        (lacking(Member.RECEIPT), "no-receipt"),
    ],
)
def test_a_run_that_ends_without_its_tpm_is_a_true_record_of_a_failure(chip, hooks, reason):
    verdict = OnChip(chip, **hooks).verdict()
    assert (verdict_text.status(verdict), verdict.reason, verdict.properties) == (3, reason, [])


def test_a_receipts_quote_covers_its_fields_and_its_boot(chip):
    for hooks, words in (
        ({"receipt": {"other_jobs": ["7"]}}, "another statement"),
        ({"meanwhile": chip.boot}, "another boot"),
    ):
        failed = first_failed(OnChip(chip, **hooks).verdict().checks)
        assert (failed.id, words in failed.detail) == ("wipe-receipt", True)


def edited(change):
    return lambda text: b64(change(base64.b64decode(text)))


def unrestricted(key):
    return key[:7] + bytes([key[7] & ~1]) + key[8:]


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ({"quote": {"signature": edited(lambda s: s[:-3])}}, "signature is malformed"),
        ({"quote": {"signature": edited(lambda s: s + b"x")}}, "more bytes follow"),
        ({"quote": {"message": edited(lambda s: s[:-1])}}, "not signed by the TPM"),
        ({"quote": {"message": "*"}}, "quote.message"),
        ({"quote": {"registers.4": OTHER}}, "not those that the TPM quoted"),
        ({"enrolled": {"endorsement": edited(lambda s: s[:200])}}, "certificate is malformed"),
        ({"enrolled": {"endorsement": MAKER.root.certificate}}, "not for an RSA key"),
        ({"enrolled": {"issuers": [Maker(KEYS["x"]).root.certificate]}}, "issuers is broken"),
        ({"enrolled": {"attestation_key": edited(unrestricted)}}, "not a restricted"),
        ({"enrolled": {"attestation_key": edited(lambda s: s[:-8] + bytes(8))}}, "the curve"),
        ({"attestation": {"tpm": None}}, "not valid JSON"),
        ({"attestation": {"prolog": OTHER}}, "another job's"),
        ({"signers": {"attestation": "job"}}, "not trusted for this"),
        ({"log": event_logs.log_of(event_logs.boot())[:-1]}, "event log is malformed"),
    ],
)
def test_malformed_evidence_gets_no_key_and_exits_4(chip, hooks, words):
    run = OnChip(chip, terms={"require": []}, **hooks)
    refused(run, "bad-key-request", "key-request", words)


def test_nothing_else_that_the_attestation_key_signs_is_a_quote(chip):
    key = tpm_tools.ATTESTATION_KEY
    for line, words in (
        (f"certify -c {key} -C {key} -g sha256 -o m -s s", "not a TPM's quote"),
        (f"quote -c {key} -g sha256 -l sha256:16 -q {{}} -m m -s s", "does not cover registers"),
    ):

        def instead(quote, line=line):
            chip.call(line.format(base64.b64decode(quote["message"])[44:76].hex()))
            made = {"message": chip.folder / "m", "signature": chip.folder / "s"}
            quote |= {name: b64(path.read_bytes()) for name, path in made.items()}

        refused(OnChip(chip, quote=instead), "bad-key-request", "key-request", words)


def test_a_certificate_leads_to_a_root_only_through_authorities(chip):
    key = endorsement.read(base64.b64decode(chip.identity.endorsement)).key
    signers = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("root", "between")}
    dates = endorsement.certificate(MAKER.certify(None))

    def issue(issuer, name, *extensions):
        draft = x509.CertificateBuilder(
            *(x509.Name.from_rfc4514_string(f"CN={each}") for each in (issuer, name)),
            signers[name].public_key() if name in signers else key,
            1,
            dates.not_valid_before_utc,
            dates.not_valid_after_utc,
        )
        for extension in extensions:
            draft = draft.add_extension(extension, critical=True)
        return b64(draft.sign(signers[issuer], hashes.SHA256()).public_bytes(Encoding.DER))

    authority = x509.BasicConstraints(True, None)
    maker = x509.DirectoryName(x509.Name.from_rfc4514_string("2.23.133.2.1=id:00001014"))
    own = issue("between", "tpm", x509.SubjectAlternativeName([maker]))
    trust = {"tpm_roots": [{"site": "lab", "certificate": issue("root", "root", authority)}]}

    def run(certificate, *issuers):
        return OnChip(
            chip, trust=trust, enrolled={"endorsement": certificate, "issuers": [*issuers]}
        )

    assert run(own, issue("root", "between", authority)).verdict().properties == ["tpm"]
    lacks(run(own), "root is not trusted")
    refused(run(own, issue("root", "between")), "bad-key-request", "key-request", "is broken")
    refused(run(issue("root", "a server")), "bad-key-request", "key-request", "it is a TPM's")


def test_a_known_boot_verifies_whatever_the_machines_serial_number(chip):
    boots = [reference("old", kernel=b"5.0"), reference(serial=b"8")]
    run = OnChip(chip, terms=MEASURED, trust={"boots": boots})
    assert (run.key, run.verdict().properties) == (KEY, ["tpm", "measured-boot"])
    elsewhere = {"boots": [reference(site="elsewhere")]}
    lacks(OnChip(chip, terms=MEASURED, trust=elsewhere), "no reference values")
    untrusted = {"boots": boots, "tpm_roots": []}
    lacks(OnChip(chip, terms=MEASURED, trust=untrusted), "no TPM root")


@pytest.mark.parametrize("part", boot_values.PARTS)
def test_a_mismatch_names_what_differed(chip, part):
    boots = [reference("far", firmware=b"x", kernel=b"x"), reference(**{part: b"expected"})]
    run = OnChip(chip, terms=MEASURED, trust={"boots": boots})
    lacks(run, f"differs from good in the {part.replace('_', ' ')}")
    assert " and " not in run.refusal


def test_a_log_cannot_be_made_to_tell_of_another_boot(other):
    trust = {"boots": [reference()]}
    other.boot(command_line=b"init=/bin/sh")
    good = event_logs.log_of(event_logs.boot())
    lacks(
        OnChip(other, terms=MEASURED, trust=trust, log=good), "not replay to the quoted register 9"
    )
    relabelled = event_logs.log_of([(r, kind, b"", what) for r, kind, _, what in other.events])
    lacks(OnChip(other, terms=MEASURED, trust=trust, log=relabelled), "differs from good")
    older = event_logs.older_log_of(other.events)
    lacks(OnChip(other, terms=MEASURED, trust=trust, log=older), "lacks sha256 digests")
    lacks(OnChip(other, terms=MEASURED, trust=trust, request={"event_log": None}), "no event log")


def test_the_same_measurements_in_another_order_do_not_match(chip):
    *earlier, arguments, initrd = event_logs.boot()
    swapped = boot_values.of(event_log.parse(event_logs.log_of([*earlier, initrd, arguments])))
    boots = [{"site": "lab", "name": "good", **swapped}]
    lacks(OnChip(chip, terms=MEASURED, trust={"boots": boots}), "in the order of events")


def test_tpm2_eventlog_replays_a_log_as_we_do(tmp_path):
    (tmp_path / "log").write_bytes(
        log := event_logs.log_of([(r, 5, d, m) for r, _, d, m in event_logs.boot()])
    )
    said = subprocess.check_output(["tpm2_eventlog", tmp_path / "log"], env=tools_environment())
    for bank in event_logs.BANKS:
        used = [value for value in event_log.replay(event_log.parse(log), bank) if any(value)]
        assert len(used) == 9
        assert all(value.hex().encode() in said.partition(b"\npcrs:")[2] for value in used)


def test_a_tpm_that_is_locked_out_still_serves(other):
    other.call("dictionarylockout --setup-parameters --max-tries=1 -t 9999 -l 9999")
    other.call("nvdefine -C owner -s 1 -p right -a authread|authwrite 0x1000001")
    for words in ("", "", "lockout"):  # its first answer may be to try again
        with pytest.raises(tpm_tools.TpmError, match=words or None):
            other.call("nvread -P wrong 0x1000001")
    run = OnChip(other)
    assert (run.key, run.verdict().properties) == (KEY, ["tpm"])
    assert run.wrapped.startswith(wrapping.MARK)
