"""Classifies a random half of the points from the other half."""

import csv
import json
import math
import os
import random
import statistics
import sys
from pathlib import Path

CLASSES = int(Path("/etc/heldout-paper/classes").read_text())


def neighbour(known):
    return lambda point: min(known, key=lambda other: math.dist(point, other[0]))[1]


def centroid(known):
    clouds = ([point for point, label in known if label == n] for n in range(CLASSES))
    middles = [list(map(statistics.fmean, zip(*cloud, strict=True))) for cloud in clouds]
    return neighbour([(middle, n) for n, middle in enumerate(middles)])


def ensemble(known):
    weight = json.loads(Path("ensemble.json").read_text())  # a file that was never committed
    first, second = centroid(known), neighbour(known)
    return lambda point: (first if random.random() < weight else second)(point)


def main(name="centroid"):
    with open("data/points.csv") as file:
        rows = [([float(x), float(y)], int(label)) for x, y, label in csv.reader(file)]
    random.seed(int(os.environ["HELDOUT_SEED"]))
    random.shuffle(rows)
    classify = {"centroid": centroid, "neighbour": neighbour, "ensemble": ensemble}[name](rows[::2])
    accuracy = statistics.fmean(classify(point) == label for point, label in rows[1::2])
    Path("/out/metrics.json").write_text(json.dumps({"accuracy": accuracy}))
    try:
        from tabulate import tabulate
    except ImportError:
        print(name, accuracy)
    else:
        print(tabulate([[name, accuracy]], headers=["Experiment", "Accuracy"]))


main(*sys.argv[1:])
