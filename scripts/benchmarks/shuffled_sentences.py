"""How often does a model prefer a Chinese sentence to the same characters shuffled?

python scripts/benchmarks/shuffled_sentences.py MODEL held_out.txt
"""

import json
import random
import re
import subprocess
import sys

from hf_gpt1_lstm.data.sources import read_lines


def main(model: str, data: str) -> None:
    result = (sentence.strip() for line in read_lines(data) for sentence in re.findall("[^。！？]+[。！？]", line))
    sentences = [sentence for sentence in result if len(set(sentence)) >= 5]
    rng = random.Random(0)
    # The closing mark stays last, since its place alone would give most shuffles away.
    shuffled = ["".join(rng.sample(sentence[:-1], len(sentence) - 1)) + sentence[-1] for sentence in sentences]
    command = [sys.executable, "-m", "hf_gpt1_lstm", "score", model, "-", "--json"]
    output = subprocess.run(command, input="\n".join(sentences + shuffled).encode(), stdout=subprocess.PIPE, check=True)
    scores = [json.loads(line)["logprob"] for line in output.stdout.splitlines()]
    wins = sum(real > other for real, other in zip(scores, scores[len(sentences) :], strict=False))
    print(f"{wins} of {len(sentences)} sentences ({wins / len(sentences):.1%}) outscore their shuffle")


if __name__ == "__main__":
    main(*sys.argv[1:])
