"""The time to deal one step's documents to many ranks, and how even the deal is."""

import argparse
import statistics
import timeit
from functools import partial

import numpy as np

from finetune_trainer.packing.assignment import Table, balance_by_cost, balance_by_prefix


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--documents", type=int, default=8192)
    arguments = parser.parse_args()
    lengths = np.random.RandomState(0).lognormal(6.5, 0.8, arguments.documents).clip(64, 8192).astype(np.int64)
    table = Table(arguments.ranks, capacity=16_384, pair_cost=4e-5)  # The pair cost of an 8B Llama.
    shared = np.append(0, np.full(len(lengths) - 1, 48))
    dealers = {
        "by cost": partial(balance_by_cost, lengths, table),
        "by prefix": partial(balance_by_prefix, lengths, shared, table),
    }
    costs = np.array(table.costs(lengths))
    for name, deal in dealers.items():
        seconds = statistics.median(timeit.repeat(deal, number=1, repeat=9))
        rounds = np.array([costs[pack].sum() for pack in deal()]).reshape(-1, table.ranks)
        busy = rounds.mean(axis=1).sum() / rounds.max(axis=1).sum()
        print(
            f"{name}: {seconds * 1000:.0f} ms; {len(rounds)} round(s), in which ranks are busy {busy:.0%} of the time"
        )


if __name__ == "__main__":
    main()
