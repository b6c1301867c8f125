"""Finds the answer within a chat model's text. It never sees the item's own label.

A text that gives no answer, or several at once, gives None: hedging must not pay. The text is
hostile, so each pattern of ours does a bounded amount of work at each position.
"""

import re
import unicodedata
from collections.abc import Sequence

Rule = str | dict[str, str]  # "choice", "number", "contains", or {"regex": PATTERN}

_TAG = r"(?:(?:seed:)?think|thinking|thought|reasoning|scratchpad)"
_OPENS = re.compile(rf"<{_TAG}>|\[THINK\]|◁think▷|<\|channel\|>analysis", re.IGNORECASE)
_CLOSES = re.compile(rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>", re.I)

_MARKUP = re.compile(r"[*_`$\"“”]|\\(?:text(?:bf)?|math(?:bf|rm))\b|\\[()\[\]]|</?answer>")
_NEXT_QUESTION = re.compile(r"\n(?:Question|Q) ?[0-9]{0,3}:")
_ALONE = r"(?<![\w'\u2019°/-])(?<!\w\.)([A-Z])(?![\w+#]|['\u2019.-]\w)"
_BARE = re.compile(r"[(\[{']{0,3}([A-Za-z])[)\]}'.:!]{0,3}")
_STATED = re.compile(
    r"(?:(?i:\banswer|\b(?:correct|right|best) (?:option|choice|letter|one))"
    r"(?:(?: to [^\n.:]{1,80}?)? (?i:is|would be|must be|should be)| ?[:=-])|\\boxed)"
    r"[\s:]{0,9}(?i:(?:option|choice|letter) )?[(\[{']{0,3}"
    rf"(?:{_ALONE}|([a-z])(?=[)\]}}]|\.?(?:\n|$)))"
)
_CALLED_RIGHT = re.compile(rf"{_ALONE}\)? is (?:the )?(?:correct|right|best|answer)\b")
_LISTED = re.compile(r"^[ (\[-]{0,4}([A-Z])(?:[)\]:]|\.(?!\w)| -|$)", re.MULTILINE)
_ALSO = re.compile(rf"[)\]}}]?(?:,? (?:or|and) |, ?| ?/ ?| & )\(?(?:{_ALONE}|(?<=/)([A-Z])\b)")
_WORD_FOLLOWS = re.compile(r" (?!(?:is|or|and|because|since|as|seems|would be)\b)[a-z0-9]")
_DENIED = re.compile(r"(?:\bnot|n't|\bnor|\bneither) (?:be )?(?:option )?\(?$")
_CALLED_WRONG = re.compile(r"\)? is (?:not|wrong|incorrect)\b")

_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([0-9]{1,20})\}\{([0-9]{1,20})\}")
_GAPS = "'\u2019\u00a0\u2009\u202f"


def extract(text: str, rule: Rule, labels: Sequence[str] = (), decimal: str = ".") -> str | None:
    """Return the answer that `rule` finds in `text` outside any reasoning, or None.

    `labels` are all the possible answers: letters for "choice", and phrases for "contains".
    """
    text = without_reasoning(text).strip()
    if isinstance(rule, dict):
        found = re.search(rule["regex"], text)
        return found[1] if found else None
    if rule == "choice":
        return _choice(text, "".join(labels).upper() or "ABCDEFGHIJ")
    return _last_number(text, decimal) if rule == "number" else _contained(text, labels)


def without_reasoning(text: str) -> str:
    """Leave out each reasoning block, also one that is cut short or that the prompt opened."""
    kept = []
    for at, part in enumerate(parts := _CLOSES.split(text), 1):
        before, *inside = _OPENS.split(part, maxsplit=1)
        if inside or at == len(parts):
            kept.append(before)
        else:
            kept.clear()
    return "\n".join(kept)


def _choice(text: str, letters: str) -> str | None:
    # A model that completes text goes on to invent further questions, and answers those too.
    text = _NEXT_QUESTION.split(_MARKUP.sub("", text), maxsplit=1)[0].strip()
    if (bare := _BARE.fullmatch(text)) and bare[1].upper() in letters:
        return bare[1].upper()
    stated = [m for p in (_STATED, _CALLED_RIGHT) for m in p.finditer(text) if _is_choice(m)]
    if stated:
        last = max(stated, key=lambda match: match.end())
        letter = (last[1] or last[2]).upper()
        hedged = _ALSO.match(text, last.end(last.lastindex or 0)) or _ends_a_list(
            text, last.start()
        )
        return letter if letter in letters and not hedged else None
    listed = {match[1] for match in _LISTED.finditer(text)}
    if len(listed) == 1 and (first := _LISTED.match(text)) and not _ALSO.match(text, first.end()):
        return first[1] if first[1] in letters else None
    named = {m[1] for m in re.finditer(_ALONE, text) if m[1] in letters and _is_choice(m)}
    return named.pop() if len(named) == 1 and not re.search(r"\b[A-Z]/[A-Z]\b", text) else None


def _ends_a_list(text: str, start: int) -> bool:
    return bool(re.search(r"\b[A-Z]\)? (?:or|and) \(?$", text[max(0, start - 9) : start]))


def _is_choice(match: re.Match[str]) -> bool:
    """Whether a letter is put forward: "A cat", "I think" and "not B" put none forward."""
    if not match[1]:
        return True
    text, (start, end) = match.string, match.span(1)
    if match[1] in "AI" and _WORD_FOLLOWS.match(text, end):
        return False
    return not (_DENIED.search(text[max(0, start - 24) : start]) or _CALLED_WRONG.match(text, end))


def _last_number(text: str, decimal: str) -> str | None:
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace(",\\!", ",")
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("\\,", "\u2009").replace("\\$", "$"))
    text = re.sub(r"\^\{-?[0-9]{1,9}\}|\^-?[0-9]{1,9}", "", text)  # as in "25 cm^2"
    group, mark = ("[.]", "[.,]") if decimal == "," else (",", "[.]")
    whole = (
        rf"[1-9][0-9]{{0,2}}(?:(?:{group}|[{_GAPS}])[0-9]{{3}}){{1,20}}(?![0-9])"
        r"|[1-9][0-9]?(?:,[0-9]{2}){1,9},[0-9]{3}(?![0-9])|[0-9]+"
    )
    # After a digit or a bracket, "-" is a range or a subtraction. After a letter, it is a hyphen.
    pattern = (
        r"(?:(?<![\w)])(-)[$€£¥₹]?)?(?<![A-Za-z0-9])"
        rf"([0-9]+/[0-9]+|(?:(?:{whole})(?:{mark}[0-9]+)?|(?<!\.)\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
    )
    found = re.findall(pattern, text)
    return "".join(found[-1]) if found else None


def _contained(text: str, labels: Sequence[str]) -> str | None:
    """The one label that the text holds as whole words. "not spam" does not also hold "spam"."""
    text, found = _plain(text), []
    spelled = {_plain(label): label for label in labels}
    for phrase in sorted((phrase for phrase in spelled if phrase in text), key=len, reverse=True):
        text, count = re.subn(_whole(phrase), "\0", text)
        if count:
            found.append(spelled[phrase])
    return found[0] if len(found) == 1 else None


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _whole(phrase: str) -> str:
    """A pattern for the phrase, but not within a word or a number. Some scripts have no spaces."""
    letter = r"[^\W_\u0e00-\u0eff\u3040-\u9fff]"
    before = rf"(?<!{letter})" if re.match(letter, phrase[:1]) else ""
    after = rf"(?!{letter})" if re.match(letter, phrase[-1:]) else ""
    before += r"(?<![0-9][.,])(?<!-)" if phrase[:1].isdigit() else ""
    after += r"(?![.,][0-9])" if phrase[-1:].isdigit() else ""
    return before + re.escape(phrase) + after
