"""The choices of a multiple-choice item: how they are listed, and which letter is right."""

from string import ascii_uppercase as LETTERS
from typing import Any

from . import values
from .settings import DatasetError, Settings


def of(inputs: list[Any], settings: Settings) -> list[str]:
    """Return an item's choices, from one column that holds a list or from a column each."""
    cells = [inputs[at] for at in settings.choices]
    if len(cells) == 1:
        cells = _as_list(cells[0], settings.inputs[settings.choices[0]])
    texts = [values.as_text(cell).strip() for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    if not (2 <= len(texts) <= len(LETTERS) and all(texts)):
        raise DatasetError("it needs 2 to 26 choices, with no empty one between. Fill them in.")
    return texts


def listed(inputs: list[Any], settings: Settings) -> str:
    """Return the choices as lines, each after its letter."""
    return "\n".join(f"{a}. {text}" for a, text in zip(LETTERS, of(inputs, settings), strict=False))


def right_letter(settings: Settings, label: Any, *inputs: Any) -> str:
    """Return the letter of the choice that a row's label means, or raise `DatasetError`."""
    texts, text = of(list(inputs), settings), values.as_text(label).strip()
    cell, kind = inputs[settings.choices[0]], settings.choice_label
    names: list[Any] = list(texts)
    if kind == "letter":
        # ARC names each item's choices itself, at times with digits.
        own = cell.get("label") if isinstance(cell, dict) else None
        names = [str(name).upper() for name in (own if isinstance(own, list) else LETTERS)]
        text = text.strip("().").upper()
    elif kind != "text":
        names = [str(at + (kind == "from-1")) for at in range(len(texts))]
        text = text.removesuffix(".0")
    if names[: len(texts)].count(text) != 1:
        raise DatasetError(
            f"{settings.label!r} does not name one of its {len(texts)} choices, as choice_label = "
            f'"{kind}" reads it. Set choice_label to "letter", "from-0", "from-1" or "text", or '
            "list a mark for a missing label in `skip_labels`."
        )
    return LETTERS[names.index(text)]


def _as_list(cell: Any, column: str) -> list[Any]:
    if isinstance(cell, str):
        try:
            cell = values.strict_json(cell)
        except ValueError:
            cell = None
    if isinstance(cell, dict):
        lettered = list(cell) == list(LETTERS[: len(cell)])
        cell = list(cell.values()) if lettered else cell.get("text")
    # An object for each choice could say which one is right.
    if not isinstance(cell, list) or any(isinstance(choice, list | dict) for choice in cell):
        raise DatasetError(
            f"{column!r} is not a JSON list of texts. Make it one, or give `choices` a column "
            "for each choice."
        )
    return cell
