"""Finds the answer within a chat model's text. It never sees the item's own label.

A text that gives no answer, or several at once, gives None: hedging must not pay. The text is
hostile, so each pattern of ours does a bounded amount of work at each position.
"""

import re
import unicodedata
from collections import deque
from collections.abc import Sequence

Rule = str | dict[str, str]  # "choice", "number", "contains", or {"regex": PATTERN}

_TAG = r"(?:(?:seed:)?think|thinking|thought|reasoning|scratchpad)"
_OPENS = re.compile(rf"<{_TAG}>|\[THINK\]|◁think▷|<\|channel\|>analysis", re.IGNORECASE)
_CLOSES = re.compile(rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>", re.I)

_MARKUP = re.compile(r"[*_`$\"“”]|\\(?:text(?:bf)?|math(?:bf|rm))\b|\\[()\[\]]|</?answer>")
_NEXT_QUESTION = re.compile(r"\n(?:Question|Q) ?[0-9]{0,3}:")
_LEAD = re.compile(r"[*_]{0,3}(?:the )?(?:correct )?answer(?: is:?|:)[*_]{0,3}\s", re.IGNORECASE)
_ALONE = r"(?<![\w'\u2019°/-])(?<!\w\.)([A-Z])(?![\w+#]|['\u2019.-]\w)"
_BARE = re.compile(r"[(\[{']{0,3}([A-Za-z])[)\]}'.:!]{0,3}")
_STATED = re.compile(
    r"(?:(?i:(?<!incorrect )(?<!wrong )\banswer"
    r"|\b(?:correct|right|best) (?:option|choice|letter|one))"
    r"(?:(?: to [^\n.:]{1,80}?)? (?i:is|would be|must be|should be)| ?[:=-])|\\boxed)"
    r"[\s:]{0,9}(?i:(?:option|choice|letter) )?[(\[{']{0,3}"
    rf"(?:{_ALONE}|([a-z])(?=[)\]}}]|\.?(?:\n|$)))"
)
_CALLED_RIGHT = re.compile(rf"{_ALONE}\)? is (?:the )?(?:correct|right|best|answer)\b")
_LISTED = re.compile(r"^[ (\[-]{0,4}([A-Z])(?:[)\]:]|\.(?!\w)| -|$)", re.MULTILINE)
_ALSO = re.compile(
    r"[)\]}]?(?:,? \(?(?:or|and) (?:(?:maybe|perhaps|possibly|option) ){0,2}|, ?| ?/ ?| & )"
    rf"\(?(?:{_ALONE}|(?<=/)([A-Z])\b)"
)
_WORD_FOLLOWS = re.compile(r" (?!(?:is|or|and|because|since|as|seems|would be)\b)[a-z0-9]")
_DENIED = re.compile(
    r"(?:\bnot|n't|\bnor|\bneither|\b(?:incorrect|wrong) answer is) (?:be )?(?:option )?\(?$"
)
_CALLED_WRONG = re.compile(r"\)? is (?:not|wrong|incorrect)\b")

_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([0-9]{1,20})\}\{([0-9]{1,20})\}")
_GAPS = "'\u2019\u00a0\u2009\u202f"
_UNIT_POWER = re.compile(r"(?:(?<=[A-Za-z]{2})|(?<=\b[ms]))\}?\^(?:\{-?[123]\}|-?[123](?![0-9]))")
# What stands before or after a number that is only a part of a power, a root, a sum or a time.
_PART_AFTER = re.compile(
    r"(?:\^ ?[({]?|(?:\^|\\[dt]?frac|\})\{[^{}]*|(?:√|sqrt) ?[({]?|[0-9][.:_]|/ ?"
    r"|[0-9)](?:\*{1,2}| \*{1,2} | ?(?:[+x\u00d7÷·]|\\times|\\cdot|\\div) ?))[$€£¥₹]?\Z"
)
_PART_BEFORE = re.compile(
    r"\)?\^(?!\{?\\circ)|[²³¹\u2070-\u207b¼-¾\u2150-\u215e]|k\b| ?(?:[π√]|\\(?:pi|sqrt)\b)"
    r"| ?(?i:hundred|thousand|[mb]illion|trillion|bn)\b"
)
_NEGATED = r"(?<!\bnot )(?<!n['\u2019]t )(?<!\bnon-)"


def extract(
    text: str,
    rule: Rule,
    labels: Sequence[str] = (),
    decimal: str = ".",
    options: Sequence[str] = (),
) -> str | None:
    """Return the answer that `rule` finds in `text` outside any reasoning, or None.

    `labels` are all the possible answers: letters for "choice", and phrases for "contains".
    `options` are the texts for which those letters stand, if they are known.
    """
    text = without_reasoning(text).strip()
    if isinstance(rule, dict):
        found = re.search(rule["regex"], text)
        return found[1] if found else None
    if rule == "choice":
        letters = "".join(labels).upper() or "ABCDEFGHIJ"
        if quoted := _quoted_options(text, letters, options):
            return quoted[0] if len(quoted) == 1 else None
        return _choice(text, letters)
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


def _quoted_options(text: str, letters: str, options: Sequence[str]) -> list[str]:
    """The letters of the options that are the whole answer. "Vitamin C" is not the letter C."""
    text = _NEXT_QUESTION.split(text, maxsplit=1)[0]
    said = text[lead.end() :] if (lead := _LEAD.match(text)) else text
    if (bare := _BARE.fullmatch(_trimmed(said))) and bare[1].upper() in letters:
        return []
    # Options may differ in nothing but case or a mark, so the closest spelling goes first.
    for spell in (str.strip, _trimmed, lambda words: _plain(_trimmed(words))):
        wanted = spell(said)
        if wanted and (
            found := [a for a, o in zip(letters, options, strict=False) if spell(o) == wanted]
        ):
            return found
    return []


def _trimmed(text: str) -> str:
    marks = ' \n*`"“”'
    return text.strip(marks).removesuffix(".").strip(marks)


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
    first = _LISTED.match(text) if len(listed) == 1 else None
    if first and not (_ALSO.match(text, first.end()) or _CALLED_WRONG.match(text, first.end(1))):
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
    text = re.sub(r"(?<=[0-9])(?=\\[dt]?frac)", " ", text.replace("\N{EN DASH}", "-"))
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("\\,", "\u2009").replace("\\$", "$"))
    text = _UNIT_POWER.sub("", text)  # as in "25 cm^2"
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
    last = next(iter(deque(re.finditer(pattern, text), maxlen=1)), None)
    return "".join(last.groups("")) if last and _stands_alone(last) else None


def _stands_alone(number: re.Match[str]) -> bool:
    """Whether a number is a whole value. A part of one, as in "2^10", would be a wrong answer."""
    text, (start, end) = number.string, number.span()
    before = text[max(0, start - 40) : start]
    if _PART_AFTER.search(before) or _PART_BEFORE.match(text, end):
        return False
    if before.endswith(tuple("$€£¥₹")) and re.match(r"[KMB]\b", text[end : end + 2]):
        return False
    # "1 1/2" and "12 000" may each be one number or two.
    spaced = re.search(r"(?<![0-9])[0-9]{1,3} \Z", before)
    return not (spaced and re.match(r"[0-9]+/|[0-9]{3}(?![0-9])", number[0]))


def _contained(text: str, labels: Sequence[str]) -> str | None:
    """The one label that the text holds as whole words. "not spam" does not hold "spam"."""
    text, found = _plain(text), []
    spelled = {_plain(label): label for label in labels}
    for phrase in sorted((phrase for phrase in spelled if phrase in text), key=len, reverse=True):
        if re.search(_NEGATED + _whole(phrase), text):
            found.append(spelled[phrase])
        text = re.sub(_whole(phrase), "\0", text)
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
