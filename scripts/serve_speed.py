"""Tokens a second from servers of OpenAI's API that are already running, in alternating rounds.

    python scripts/serve_speed.py QUESTIONS.csv CLIENTS URL [URL …]

The file needs a `question` column, as GSM8K's has. Every server gets the same questions in a round, and new ones in the
next. Answers are greedy, and may have from 32 to 128 tokens. The time includes reading the prompts.
"""

import argparse
import csv
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI


def tokens_per_second(url, asked, clients):
    chats = OpenAI(base_url=url, api_key="none", max_retries=0).chat.completions

    def ask(question, limit):
        messages = [{"role": "user", "content": question}]
        return chats.create(model="any", messages=messages, max_tokens=limit, temperature=0).usage.completion_tokens

    ask("Hello", 2)
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(ask, *zip(*asked, strict=True)))
    return tokens / (time.perf_counter() - started)


def main(questions, clients, urls, rounds, requests):
    with questions.open(newline="", encoding="utf-8") as file:
        texts = [row["question"] for row in csv.DictReader(file)]
    rng = random.Random(clients)
    rng.shuffle(texts)
    speeds = {url: [] for url in urls}
    for _ in range(rounds):
        asked = [(texts.pop(), rng.randint(32, 128)) for _ in range(requests or max(2 * clients, 3))]
        for url in urls:
            speeds[url].append(tokens_per_second(url, asked, clients))
    for url, own in speeds.items():
        ratio = statistics.median(first / this for first, this in zip(speeds[urls[0]], own, strict=True))
        print(f"{url}: {', '.join(f'{speed:.1f}' for speed in own)} tokens/s; the first is {ratio:.2f}× this")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("clients", type=int)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, help="in each round (default: two for each client, and at least 3)")
    main(**vars(parser.parse_args()))
