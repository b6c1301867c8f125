import contextlib

import pytest

from relay_rig import OK, Model, Relay


@pytest.fixture
def rig():
    """Starts a scripted model and a relay in front of it."""
    with contextlib.ExitStack() as stack:

        def make(script=OK, listening=True, **settings):
            model = stack.enter_context(contextlib.closing(Model(script, listening)))
            relay = stack.enter_context(contextlib.closing(Relay(model.port, **settings)))
            if listening:
                assert relay.event() == {"event": "ready"}
            return model, relay

        yield make
