"""How many untranslatable items a translator copies: python -m scripts.experiments.copy_test MODEL --language de

Each sentence is a template with one item. The splits share no template, pattern or name, and `tuning` is for choosing
settings. Training uses none of them: its random strings come from `models/copy_augmentation.py`.
"""

import argparse
import json
import random
import re
import string
from collections import defaultdict
from itertools import product

from hf_gpt1_lstm import predict

# In a pattern, 9 is a digit, A a capital, ~ a lower-case letter, and W one of `WORDS`.
PATTERNS = {
    "tuning": {
        "number": ["99", "999", "9,9", "99%"],
        "time": ["9:99", "99/99/99"],
        "code": ["AA999", "A-9", "~~9~~9"],
        "address": ["www.W.de", "W@W.org"],
        "emoji": ["🐶", "★", "🚲🚲"],
        "placeholder": ["{9}", "%d", "$W", "[W]"],
    },
    "test": {
        "number": ["9", "9999", "99.99", "9,999,999", "€99", "-9.9"],
        "time": ["19:59", "09:59:59", "2099-09-19", "19.09.1999"],
        "code": ["AAA-9999", "A9A 9A9", "v9.99.9", "#9~9~9~", "W_W", "AA99-~~~~-9999-AAAA"],
        "address": ["https://W.com/W?id=999", "W.W@W.net", "http://W.W.io/W/W-W.html", "W.org"],
        "emoji": ["🎉", "❤️", "👍🏽", "👨‍👩‍👧", "🇯🇵", "😀"],
        "placeholder": ["{name}", "%s", "{{W}}", "%(W)s", "${W}", "%1$s", "<W>", "{W_W}"],
    },
}
WORDS = ["user", "shop", "hund", "example", "data", "blue", "house", "count", "mail", "strasse", "item", "news"]
NAMES = {
    "tuning": """Abernathy Nakamura Oyelaran Svetlana Thaddeus Ingeborg Rajesh Fitzgerald Lindqvist Giuseppe Mbeki
        Zoltan Hollingsworth Priya Kaufmann Yusuf Delacroix Wojciech Marisol Eberhard Nguyen Siobhan Rosenthal Björk""",
    "test": """Kowalski Okonkwo Xiomara Brunhilde Takahashi Gwendolyn Dmitri Fatima Vasquez Henrietta Chidi Leopold
        Anastasia Bartholomew Mehmet Ishikawa Oluwaseun Pemberton Quentin Rasmussen Sørensen Tchaikovsky Ulrike
        Venkatesh Winterbottom Yevgenia Zimmermann Aurelio Dvořák Esposito Farouk Guðrún Huxley Jorge Kiplagat""",
}
# The templates of names, and those of the other items.
TEMPLATES = {
    ("de", "tuning"): (
        ["{} spielt im Garten mit einem Ball.", "Ein Junge winkt {} zu.", "Zwei Männer fahren mit dem Zug nach {}."],
        ["Ein Mann hält ein Schild mit {} hoch.", "Auf dem Bus steht {}.", "{} ist auf einer roten Mauer zu sehen."],
    ),
    ("de", "test"): (
        [
            "{} sitzt auf einer Bank und liest.",
            "Eine Frau spricht mit {} auf der Straße.",
            "Der Hund von {} rennt über die Wiese.",
            "Ein Kind namens {} springt ins Wasser.",
            "Bitte gib das Buch morgen {}.",
        ],
        [
            "Eine Frau schreibt {} an die Tafel.",
            "Der Spieler mit der Nummer {} wirft den Ball.",
            "Ein Mädchen trägt ein Hemd mit der Aufschrift {}.",
            "{} steht auf dem Fenster eines Ladens.",
            "Bitte sende {} an meinen Bruder, bevor du gehst.",
        ],
    ),
    ("en", "tuning"): (
        ["{} is my best friend.", "I met {} at the station.", "We are going to {}."],
        ["The answer is {}.", "He sent {} to me yesterday.", "{} is written on the door."],
    ),
    ("en", "test"): (
        [
            "{} doesn't like coffee.",
            "Have you ever talked to {}?",
            "I gave {} a book last week.",
            "My teacher's name is {}.",
            "She said that {} would come tomorrow.",
        ],
        [
            "Please write {} on this paper.",
            "Do you know what {} means?",
            "My sister's favorite is {}.",
            "{} was not on the list.",
            "I saw {} in the newspaper this morning.",
        ],
    ),
}
ITEMS_PER_TEMPLATE = 12


def sample_item(category: str, split: str, rng: random.Random) -> str:
    if category == "name":
        return " ".join(rng.sample(NAMES[split].split(), rng.choice([1, 1, 2])))
    options = {"9": string.digits[1:], "A": string.ascii_uppercase, "~": string.ascii_lowercase, "W": WORDS}
    return "".join(rng.choice(options.get(symbol, symbol)) for symbol in rng.choice(PATTERNS[split][category]))


def generate_sentences(language: str, split: str) -> list[tuple[str, str, str]]:
    """Rows of a category, an item and a sentence."""
    rng, rows = random.Random(0), []
    for category, _ in product(["name", *PATTERNS[split]], range(ITEMS_PER_TEMPLATE)):
        for template in TEMPLATES[language, split][category != "name"]:
            rows.append((category, item := sample_item(category, split, rng), template.format(item)))
    return rows


def is_copied(item: str, translation: str) -> bool:
    """Exactly once, and not as a part of a longer word or number."""
    return len(re.findall(rf"(?<![A-Za-z0-9]){re.escape(item)}(?![A-Za-z0-9])", translation)) == 1


def measure_copy_rates(model: str, language: str, split: str) -> dict[str, float]:
    rows, results = generate_sentences(language, split), defaultdict(list)
    for (category, item, _), record in zip(rows, predict(model, [row[2] for row in rows]), strict=True):
        for key in ("all", category):
            results[key].append(is_copied(item, record["prediction"]))
    return {"sentences": len(rows)} | {key: round(sum(values) / len(values), 3) for key, values in results.items()}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "--language", choices=sorted({key[0] for key in TEMPLATES}), required=True, help="of the source"
    )
    parser.add_argument("--split", choices=PATTERNS, default="test")
    print(json.dumps(measure_copy_rates(**vars(parser.parse_args(words)))))


if __name__ == "__main__":
    main()
