"""A spreadsheet's export of reviews, and a command that labels them."""

import csv
import json
import random

LABELS = ["good", "bad"]
SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": LABELS}},
    "required": ["label"],
    "additionalProperties": False,
}
FLAGS = [
    *("--template", "Classify: {review text}", "--id-column", "order no", "--keep", "Review Text"),
    *("--response-format", json.dumps(SCHEMA), "--fields", "--temperature", "9", "--seed", "1"),
]


def export(path, count):
    """Write as Excel does where the comma is the decimal sign. Return the reviews by order."""
    pick = random.Random(0).choice
    parts = ["Great lamp", "late, and broken", 'a 5" crack', "très bien", "never again"]
    reviews = {
        f"{n:05}": f"{pick(parts)}{pick([chr(10), '; ', chr(10) * 2])}{pick(parts)} ({n})"
        for n in range(count, 0, -1)
    }
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, delimiter=";")
        table.writerows([["Reviews, all shops", "", ""], [""] * 3])
        table.writerow(["Order No", "Review Text", "Price"])
        table.writerows([order, review, "4,50"] for order, review in reviews.items())
    return reviews


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
