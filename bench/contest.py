"""Compares trainers on a noisy machine: they take turns, and each ratio gets an interval."""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

# Student's t for 95%, by the number of rounds.
T_95 = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}


def take_turns(trainers: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Every other round runs in reverse, so that a drift in the machine's speed cancels out."""
    results: dict[str, list[Any]] = {name: [] for name in trainers}
    for number in range(rounds):
        for name in list(trainers)[:: -1 if number % 2 else 1]:
            results[name].append(trainers[name]())
    return results


def speed_ratio(own_seconds: list[float], peer_seconds: list[float]) -> str:
    """The geometric mean over the rounds, and its 95% interval."""
    logs = [math.log(peer / own) for own, peer in zip(own_seconds, peer_seconds, strict=True)]
    mean = statistics.mean(logs)
    error = T_95[len(logs)] * statistics.stdev(logs) / math.sqrt(len(logs))
    return f"{math.exp(mean):.2f} ({math.exp(mean - error):.2f} to {math.exp(mean + error):.2f})"
