"""Where the checkout is, so that no test depends on the depth of its own folder."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
