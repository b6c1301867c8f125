"""Whether a node is in one of Slurm's host lists, such as gpu[01-04,7],big1."""

import re


def contains(hosts: str, node: str) -> bool:
    """Match without expanding the list, which may name millions. It must be well formed."""
    patterns = re.findall(r"(?:[^,\[]|\[.*?\])+", hosts)
    return hosts.upper() == "ALL" or any(_matches(pattern, node) for pattern in patterns)


def _matches(pattern: str, node: str) -> bool:
    rests = {node}  # what may be left of the name after the parts so far
    for text, ranges in re.findall(r"([^\[]+)|\[(.*?)\]", pattern):
        if text:
            rests = {rest[len(text) :] for rest in rests if rest.startswith(text)}
        else:
            cuts = ((rest[:n], rest[n:]) for rest in rests for n in range(1, len(rest) + 1))
            rests = {rest for number, rest in cuts if _within(number, ranges)}
    return "" in rests


def _within(number: str, ranges: str) -> bool:
    """Slurm pads each number with zeros to the width of its range's first."""
    bounds = (part.partition("-")[::2] for part in ranges.split(","))
    return number.isdigit() and any(
        int(low) <= int(number) <= int(high or low) and number == str(int(number)).zfill(len(low))
        for low, high in bounds
    )
