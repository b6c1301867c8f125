"""The HTTP service. `wire` is shared with the client, so this file imports no web stack."""
