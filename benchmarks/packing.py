"""The time to assign one step's examples to many ranks, and how even their work then is."""

import argparse
import statistics
import timeit
from functools import partial

import numpy as np

from finetune_trainer.packing.balancing import PackingBudget, balance_by_cost, balance_by_prefix


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--documents", type=int, default=8192)
    arguments = parser.parse_args()
    lengths = np.random.RandomState(0).lognormal(6.5, 0.8, arguments.documents).clip(64, 8192).astype(np.int64)
    budget = PackingBudget(arguments.ranks, capacity=16_384, query_key_cost=4e-5)  # The pair cost of an 8B Llama.
    shared = np.append(0, np.full(len(lengths) - 1, 48))
    methods = {
        "by cost": partial(balance_by_cost, lengths, budget),
        "by prefix": partial(balance_by_prefix, lengths, shared, budget),
    }
    costs = np.array(budget.costs(lengths))
    for name, assign in methods.items():
        seconds = statistics.median(timeit.repeat(assign, number=1, repeat=9))
        rounds = np.array([costs[pack].sum() for pack in assign()]).reshape(-1, budget.ranks)
        busy = rounds.mean(axis=1).sum() / rounds.max(axis=1).sum()
        print(
            f"{name}: {seconds * 1000:.0f} ms; {len(rounds)} round(s), in which ranks are busy {busy:.0%} of the time"
        )


if __name__ == "__main__":
    main()
