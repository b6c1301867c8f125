"""Finds what benchmarks and exports write in place of a label that is missing or withheld."""

import re
from collections import Counter
from decimal import Decimal

from .item import Item
from .settings import Settings
from .values import Key

# From R, pandas, databases and statistics packages, and from people. Any brackets are dropped.
_WORDS = re.compile(
    r"#?n[/.]?a\.?|#n/a n/a|[+-]?nan|nat|null|nil|\\n|undefined|-?1\.#(ind|qnan)|na_\w+_|missing"
    r"|hidden|withheld|redacted|unlabell?ed|unannotated|no[ _-]?label|not[ _]available|tb[ad]|todo"
    r"|placeholder|xxx+"
)
_MARKS = re.compile(r"[-_.?*\u2010-\u2015\u2212\u2026]*")  # SNLI has "-", and SAS has "."
_MAYBE = {"none", "unknown", "unk", "empty", "blank"}  # These are often real classes.
_SURE_CODES = {-99, -999, -9999}
_CODES = _SURE_CODES | {-1, -9, -100, 99, 999, 9999}  # GLUE's test sets have -1.
_ENOUGH = 20  # With fewer items, one label for all is nothing odd.
_FREE_TEXT = 50  # With more labels than this, a rare word such as "hidden" is just an answer.


def check(firsts: list[Item], counts: Counter[Key], settings: Settings) -> None:
    """Refuse the first label that seems to be a placeholder. `firsts` has one item a label."""
    symbols = sum(not any(map(str.isalnum, i.label.text)) and not _is_mark(i) for i in firsts)
    for item in firsts:
        word, once = _bare(item), counts[item.label.key] == 1
        if isinstance(item.label.key, Decimal):
            found = item.label.key in _CODES and _is_code(item.label.key, counts)
        elif _is_mark(item):
            found = not symbols  # Beside "+", "-" is a class.
        elif word in _MAYBE:
            found = _stands_out(item, firsts)
        elif once and item.label.text.lower() == "na" and not settings.classifies:
            found = False  # As free text, it is as likely to be sodium.
        else:
            rare = once and len(firsts) > _FREE_TEXT and word.isalpha() and len(word) > 4
            found = bool(_WORDS.fullmatch(word)) and not rare
        if found:
            settings.doubt(
                "missing",
                f"{item.place} marks its label as missing or withheld. Fill it in, or leave such "
                "rows out by listing the mark in `skip_labels`.",
            )
    if len(counts) == 1 and counts.total() >= _ENOUGH:
        settings.doubt(
            "missing", "every item has the same label, so the real ones may have been withheld."
        )


def _bare(item: Item) -> str:
    return item.label.text.casefold().strip("<>[](){}\"' ")


def _is_mark(item: Item) -> bool:
    """Brackets alone are an answer, in a task about brackets, unless they are an empty pair."""
    bare = _bare(item)
    return bool(_MARKS.fullmatch(bare)) if bare else item.label.text in ("[]", "{}", '""', "''")


def _stands_out(item: Item, firsts: list[Item]) -> bool:
    """Whether a word is unlike the other labels: numbers, letters, truths, or lower case."""
    others = [other.label for other in firsts if _bare(other) not in _MAYBE]
    if all(o.number is not None or len(o.text) == 1 or o.key in ("true", "false") for o in others):
        return True
    return item.label.text == "None" and not any(o.text[0].isupper() for o in others)


def _is_code(code: Decimal, counts: Counter[Key]) -> bool:
    """Whether a number lies apart from the other labels, which count up from 0 or 1."""
    others = sorted(key for key in counts if isinstance(key, Decimal) and key != code)
    if not others:
        return code < 0
    if others[0] < 0:
        return False
    if code in _SURE_CODES:
        return True
    if others == [1]:  # -1 and 1 are the usual two classes.
        return False
    counted = others[0] in (0, 1) and others == [others[0] + at for at in range(len(others))]
    return counted and (code < 0 or (others[-1] * 4 < code and counts[code] < counts.total() / 2))
