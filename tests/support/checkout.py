"""Where the checkout is, so that no test depends on the depth of its own folder."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
RELEASE = "29cd2a48b66094fb7ef776e2ec8ab90075e1dd07"  # the last one, with version 1 of each format
