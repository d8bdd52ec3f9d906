"""A classifier with no settings, beside TF-IDF with logistic regression, on Banking77 (PolyAI, CC BY 4.0).

    python scripts/classifier_benchmark.py FOLDER OUTPUT DRAW

FOLDER has banking77_train.csv and banking77_test.csv. DRAW is a seed, which draws ten intents and 300 of their rows,
or `all`. Both models are scored on all test rows of those intents.
"""

import csv
import json
import random
import subprocess
import sys
import time
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from finetune.scoring.classification import Outcome, calibration_error


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["text", "category"])
        writer.writeheader()
        writer.writerows(rows)


def seconds_of(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "finetune", *map(str, arguments)], check=True)
    return round(time.perf_counter() - started)


def main(folder, output, draw):
    train, test = (read(folder / f"banking77_{split}.csv") for split in ("train", "test"))
    intents = sorted({row["category"] for row in train})
    if draw != "all":
        rng = random.Random(int(draw))
        intents = rng.sample(intents, 10)
        train = rng.sample([row for row in train if row["category"] in intents], 300)
        test = [row for row in test if row["category"] in intents]
    output.mkdir(parents=True, exist_ok=True)
    write(output / "sheet.csv", train)
    write(output / "test.csv", test)

    baseline = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(C=10, max_iter=1000))
    baseline.fit([row["text"] for row in train], [row["category"] for row in train])
    found = {"tfidf": baseline.score([row["text"] for row in test], [row["category"] for row in test])}

    run, answers = output / "run", output / "answers.csv"
    found["training seconds"] = seconds_of(f"data.path={output / 'sheet.csv'}", f"output={run}")
    found["predicting seconds"] = seconds_of("predict", run, f"data.path={output / 'test.csv'}", "--to", answers)
    outcomes = [Outcome(row["category"], row["prediction"], float(row["confidence"])) for row in read(answers)]
    found["accuracy"] = sum(each.right == each.predicted for each in outcomes) / len(outcomes)
    found["valid labels"] = sum(each.predicted in intents for each in outcomes) / len(outcomes)
    found["calibration error"] = calibration_error(outcomes)
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
