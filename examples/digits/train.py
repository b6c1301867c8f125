"""Train the digits model: `train.py [WEIGHTS_FILE]`.

The weights are eight typical images of each digit, found by k-means; the model answers with
the digit of the nearest. Integers only and no randomness, so every Python finds the same ones.
"""

import csv
import sys
from pathlib import Path

HERE = Path(__file__).parent
PROTOTYPES = 8
ROUNDS = 8

Image = list[int]


def distance(one: Image, other: Image) -> int:
    return sum((a - b) ** 2 for a, b in zip(one, other, strict=True))


def mean(images: list[Image]) -> Image:
    count = len(images)
    return [(sum(pixels) + count // 2) // count for pixels in zip(*images, strict=True)]


def find_prototypes(images: list[Image]) -> list[Image]:
    prototypes = [images[index * len(images) // PROTOTYPES] for index in range(PROTOTYPES)]
    for _ in range(ROUNDS):
        groups: list[list[Image]] = [[] for _ in prototypes]
        for image in images:
            distances = [distance(image, prototype) for prototype in prototypes]
            groups[distances.index(min(distances))].append(image)
        prototypes = [mean(group) for group in groups if group]
    return prototypes


def main() -> None:
    output = Path(sys.argv[1]) if len(sys.argv) > 1 else HERE / "model" / "weights.csv"
    with (HERE / "data" / "train.csv").open(newline="") as file:
        _header, *texts = csv.reader(file)
    rows = [[int(cell) for cell in row] for row in texts]
    weights = [
        [*prototype, digit]
        for digit in range(10)
        for prototype in find_prototypes([row[:-1] for row in rows if row[-1] == digit])
    ]
    output.write_text("".join(",".join(map(str, row)) + "\n" for row in weights))


if __name__ == "__main__":
    main()
