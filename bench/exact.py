"""Known answers: a policy's exact score, the best possible one and its true quantiles, from a task's own rules."""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np

# Flat observations [batch, size] -> action [batch], q [batch, actions] and quantiles [batch, actions, K]
Decide = Callable[[np.ndarray], Any]
ROLLOUTS = 4000  # from each state, for its true quantiles
SWEEPS = 5000  # of value iteration: 20 horizons at the default discount
NEGLIGIBLE = 1e-3  # a discount past which a rollout stops, and the mean stands in for the rest


class Table:
    """`env.unwrapped.P` as arrays of [state, action, outcome]."""

    def __init__(self, env: gym.Env, limit: int | None = None) -> None:
        task: Any = env.unwrapped
        self.start = task.initial_state_distrib
        self.limit = limit or (env.spec and env.spec.max_episode_steps) or 1000
        self.states = np.arange(len(task.P))
        self.looks = getattr(task, "looks", np.eye(len(task.P), dtype=np.float32))  # each state's observation
        width = max(len(outcomes) for actions in task.P.values() for outcomes in actions.values())
        table = np.zeros((len(task.P), len(task.P[0]), width, 4))
        for state, actions in task.P.items():
            for action, outcomes in actions.items():
                table[state, action, : len(outcomes)] = outcomes
        self.chance = table[..., 0]
        self.next = table[..., 1].astype(int)
        self.reward = table[..., 2]
        self.goes_on = table[..., 3] == 0

    def backup(self, values: np.ndarray) -> np.ndarray:
        """Each action's expected reward plus the value of the state that follows, as [state, action]."""
        return (self.chance * (self.reward + self.goes_on * values[self.next])).sum(2)

    def plan(self, gamma: float) -> np.ndarray:
        """The actions of a perfect learner with this discount, by value iteration."""
        values = np.zeros(len(self.states))
        for _ in range(SWEEPS):
            values = self.backup(gamma * values).max(1)
        return self.backup(gamma * values).argmax(1)

    def score(self, actions: np.ndarray | None = None) -> float:
        """The expected return within the time limit, under `actions` or else under the best ones."""
        values = np.zeros(len(self.states))
        for _ in range(self.limit):
            q = self.backup(values)
            values = q.max(1) if actions is None else q[self.states, actions]
        return float(self.start @ values)

    def moves(self, actions: np.ndarray) -> np.ndarray:
        """The chance that an episode goes on from one state to another, as [from, to]."""
        taken = self.states, actions
        moves = np.zeros((len(self.states), len(self.states)))
        np.add.at(moves, (self.states[:, None], self.next[taken]), (self.chance * self.goes_on)[taken])
        return moves

    def means(self, actions: np.ndarray, gamma: float) -> np.ndarray:
        """Each state's expected return with no time limit: the solution of Bellman's equation."""
        rewards = (self.chance * self.reward)[self.states, actions].sum(1)
        return np.linalg.solve(np.eye(len(self.states)) - gamma * self.moves(actions), rewards)

    def visits(self, actions: np.ndarray) -> np.ndarray:
        """The share of its steps that the policy spends in each state."""
        moves = self.moves(actions)
        here = total = self.start
        for _ in range(self.limit - 1):
            here = here @ moves
            total = total + here
        return total / total.sum()

    def returns(self, actions: np.ndarray, gamma: float, state: int) -> np.ndarray:
        """Discounted returns from `state`, with no time limit, by rolling the policy through the table."""
        rng = np.random.default_rng(0)
        thresholds = self.chance[self.states, actions].cumsum(1)[:, :-1]
        returns = np.zeros(ROLLOUTS)
        running = np.arange(ROLLOUTS)
        states = np.full(ROLLOUTS, state)
        discount = 1.0
        while len(running) and discount > NEGLIGIBLE:
            outcomes = (rng.random((len(states), 1)) > thresholds[states]).sum(1)
            step = states, actions[states], outcomes
            returns[running] += discount * self.reward[step]
            running, states = running[self.goes_on[step]], self.next[step][self.goes_on[step]]
            discount *= gamma
        returns[running] += discount * self.means(actions, gamma)[states]
        return returns

    def forecast(self, decide: Decide, gamma: float) -> dict[str, Any]:
        """How far the policy's quantiles and `q` are from the truth, over the states that it visits."""
        actions, q, quantiles = decide(self.looks)
        weights = self.visits(actions)
        visited = np.flatnonzero(weights)
        weights = weights[visited]
        predicted = quantiles[visited, actions[visited]]
        levels = (np.arange(predicted.shape[1]) + 0.5) / predicted.shape[1]
        returns = np.array([self.returns(actions, gamma, state) for state in visited.tolist()])
        true = np.quantile(returns, levels, axis=1).T
        low, high = np.quantile(predicted, [[0.1], [0.9]], axis=1, method="hazen")[:, 0, :, None]
        spread = np.abs(true - np.median(true, axis=1, keepdims=True)).mean(1)
        means = self.means(actions, gamma)[visited]
        first = self.start[visited].argmax()
        return {
            "forecast_error": weights @ np.abs(predicted - true).mean(1) / (weights @ spread),
            "q_error": weights @ np.abs(q[visited, actions[visited]] - means) / (weights @ np.abs(means)),
            "coverage": weights @ ((low <= returns) & (returns <= high)).mean(1),
            "predicted": predicted[first].tolist(),
            "true": true[first].tolist(),
        }


# Blackjack-v1 has no table, so these are its rules: an endless deck, and a dealer who stands on 17.
CARDS = [*range(1, 11), 10, 10, 10]
HANDS = list(product(range(4, 22), range(1, 11), (0, 1)))  # as observed: points, the dealer's card, a usable ace


def points(total: int, ace: bool) -> int:
    return total + 10 if ace and total <= 11 else total


@cache
def stand(mine: int, total: int, ace: bool) -> float:
    """The expected reward for standing on `mine`, against a dealer who holds `total` so far."""
    theirs = points(total, ace)
    if theirs >= 17:
        return 1.0 if theirs > 21 else float(np.sign(mine - theirs))
    return float(np.mean([stand(mine, total + card, ace or card == 1) for card in CARDS]))


def blackjack_score(hits: dict[tuple[int, int, int], int] | None = None) -> float:
    """The expected reward of the policy that `hits` on these HANDS, or else of the best one."""

    @cache
    def value(total: int, ace: bool, dealer: int, dealt: bool) -> float:
        if total > 21:
            return -1.0
        mine = points(total, ace)
        standing = stand(mine, dealer, dealer == 1)
        if dealt and mine == 21:  # a natural wins, unless the dealer has one too
            standing = float(np.mean([{dealer, card} != {1, 10} for card in CARDS]))
        hitting = float(np.mean([value(total + card, ace or card == 1, dealer, False) for card in CARDS]))
        if hits is None:
            return max(standing, hitting)
        return hitting if hits[mine, dealer, mine != total] else standing

    return float(np.mean([value(a + b, 1 in (a, b), dealer, True) for a, b, dealer in product(CARDS, repeat=3)]))
