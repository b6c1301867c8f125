"""Why a run was refused or failed. Only these fixed words leave a node in the clear."""

REFUSALS = {
    "unknown-signer": "the plan's signer is not one that the dataset's terms and the gate accept",
    "terms-mismatch": "the plan does not match the dataset's terms",
    "plan-reused": "the plan's nonce or sequence number has been used before",
    "site-not-allowed": "the site is unknown, or not one that the plan and the terms allow",
    "level-too-low": "the site's level is below the minimum in the dataset's terms",
    "network-not-allowed": "the terms do not allow harness network 'node'",
    "allow-list-not-allowed": "the terms do not allow the harness an allow-list",
    "site-policy": "the plan asks for more than the site allows",
    "max-runs-reached": "the dataset has used all the key releases that its terms allow",
    "dataset-revoked": "the dataset was revoked, and its key destroyed",
    "dataset-frozen": "a backup was restored, so the dataset waits for `heldout resume`",
    "bad-key-request": "the key request is not signed by this job on a certified node",
    "node-certificate-expired": "the node's certificate has expired; the centre must renew it",
    "key-already-requested": "this run has already asked for the key with another request",
    "image-mismatch": "an image or input on the node differs from its digest in the plan",
    "ciphertext-mismatch": "the ciphertext on the node differs from its digest in the plan",
    "node-shared": "the job did not have the node to itself",
    "node-swap": "the node has active swap, which the terms do not allow",
    "node-core-dumps": "the node hands core dumps to a program, which the terms do not allow",
    "node-processes-visible": "other users of the node can see the names of the run's processes",
    "network-not-isolated": "a network namespace could not be made, or holds more than loopback",
    "probe-not-refused": "a way out of the model's namespace was not shown to be closed",
    "sandbox-mismatch": "what the kernel says of a container differs from the plan",
    "key-refused": "the key broker refused the key",
}

FAILURES = {
    "cancelled": "the run was cancelled",
    "ledger-restored": "the ledger was restored from a backup while the run was open",
    "submit-failed": "the job could not be submitted",
    "queue-timeout": "the job did not start before its deadline",
    "job-timeout": "the job ran past its time limit",
    "job-lost": "the scheduler does not know the job, and the node left no result",
    "job-failed": "the job did not end normally",
    "out-of-memory": "the job used more memory than the plan or the node allows; its images, "
    "inputs and data lie in memory, and count",
    "node-failed": "the node failed during the job",
    "no-node-evidence": "the node signed nothing: is heldout's prolog installed there?",
    "evidence-damaged": "a message from the node was changed or lost on its way",
    "runner-died": "the runner ended without signing a result",
    "runner-error": "the runner met an error of its own",
    "node-memory-full": "node memory is full",
    "spool-error": "the job could not read or write the spool",
    "image-unusable": "an image or input cannot be unpacked or started",
    "probe-failed": "the probe did not run",
    "relay-failed": "the relay ended early",
    "model-exited": "the model exited before it listened",
    "model-never-listened": "the model did not listen and become ready within its start-up time",
    "model-crashed": "the model exited during the run, and the harness failed",
    "key-timeout": "the key broker's answer did not arrive in time",
    "data-unreadable": "the sealed data could not be opened within its limits",
    "harness-crashed": "the harness exited with an error, which its log explains",
    "harness-timeout": "the harness timed out: it did not end within the plan's time limit",
    "output-invalid": "/out holds something other than regular files and folders",
    "output-too-large": "/out is larger than the plan's limits",
    "metrics-missing": "the harness wrote no /out/metrics.json, or left out a declared metric",
    "metrics-invalid": "/out/metrics.json is not an object of finite numbers",
    "metrics-undeclared": "/out/metrics.json holds a metric that the plan does not declare",
    "metrics-out-of-range": "a metric lies outside its declared range",
    "validation-failed": "the outputs fail a check that the plan declares",
    "no-receipt": "the epilog sent no wipe receipt, so node memory may not be wiped",
    "wipe-failed": "the epilog could not wipe node memory",
}

REASONS = REFUSALS | FAILURES


def explain(code: str, detail: str = "") -> str:
    return f"{REASONS[code]} ({detail})" if detail else REASONS[code]
