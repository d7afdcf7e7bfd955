"""Every rule again, in float64 NumPy, each with an event loop of its own.

It shares only the keyed random streams with fedloom, so that both draw the same clients. The model is softmax
regression from zero, as one matrix whose last column is the bias, and a task is two full-batch steps.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedloom.core.randomness import stream
from tests import tiny

RATE, STEPS = 0.1, 2
DELAYS_MS = (0, 0, 0, 40, 40, 130)
K = len(DELAYS_MS)


@dataclass
class ClientTask:
    client: int
    round: int
    sent: int
    due: int
    fails: str | None
    model: np.ndarray
    delta: np.ndarray


class World:
    """Unequal clients with delays, and a clock in milliseconds."""

    def __init__(self, dropout_rate=0.0, broken=(), uniform=False, mu=0.0):
        data = tiny.blobs()
        x, y = data.train
        rows = [data.clients == client for client in range(K)]
        self.x = [np.c_[x[own], np.ones(own.sum())] for own in rows]
        self.y = [np.eye(3)[y[own]] for own in rows]
        self.n = np.ones(K) if uniform else np.array(tiny.SIZES, float)
        self.p = self.n / self.n.sum()
        self.dropout_rate, self.broken, self.mu = dropout_rate, broken, mu
        self.start = np.zeros((3, 5))
        self.passes = STEPS  # over a client's rows in a task. One without a gradient is a third.
        self.now, self.busy, self.log = 0, {}, []

    def rounds(self, count):
        for self.round in range(1, count + 1):
            self.draws, self.sent = 0, []
            yield self.round

    def gradient(self, w, client):
        odds = np.exp(self.x[client] @ w.T)
        return (odds / odds.sum(1, keepdims=True) - self.y[client]).T @ self.x[client] / len(odds)

    def loss(self, w, client):
        logits = self.x[client] @ w.T
        return np.mean(np.log(np.exp(logits).sum(1)) - (logits * self.y[client]).sum(1))

    def random(self):
        self.draws += 1
        return stream(0, "selection", self.round, repeat=self.draws)

    def draw(self, count):
        free = [client for client in range(K) if client not in self.busy]
        count = min(count, len(free))
        return [free[rank] for rank in self.random().choice(len(free), count, replace=False)] if count > 0 else []

    def send(self, client, model, correction=0.0):
        w = model
        for _ in range(STEPS):
            w = w - RATE * (self.gradient(w, client) + self.mu * (w - model) + correction)
        drops = stream(0, "dropout", self.round, client, self.sent.count(client)).random() < self.dropout_rate
        fails = "dropped" if drops else "rejected" if client in self.broken else None
        due = self.now + round(self.passes * tiny.SIZES[client], 3) + DELAYS_MS[client]
        self.busy[client] = ClientTask(client, self.round, self.now, due, fails, w, w - model)
        self.sent.append(client)

    def next_due(self):
        return min((task.due for task in self.busy.values()), default=math.inf)

    def receive(self, takes_late=True):
        """The next upload, and its staleness."""
        task = min(self.busy.values(), key=lambda task: (task.due, task.client))
        del self.busy[task.client]
        self.now, staleness = task.due, self.round - task.round
        if staleness and not takes_late and task.fails != "dropped":
            task.fails = "discarded"
        outcome = task.fails or "applied"
        self.log.append((task.client, task.round, round(task.sent), self.round, round(self.now), staleness, outcome))
        return task, staleness

    def replies(self, enough=None, deadline=None):
        """The usable uploads of a synchronous round."""
        replies, end = [], self.now + (deadline or math.inf)
        while any(task.round == self.round for task in self.busy.values()) and len(replies) != enough:
            if self.next_due() > end:
                self.now = end
                break
            task, _ = self.receive(takes_late=False)
            replies += [] if task.fails else [task]
        return replies

    def until_quorum(self, w, m, fraction):
        """Ask, then yield each usable upload and its staleness until enough of those asked have replied."""
        for client in self.draw(m):
            self.send(client, w)
        asked, replied = len(self.sent), 0
        while replied < math.ceil(fraction * asked):
            task, staleness = self.receive()
            if not staleness:
                asked, replied = asked - bool(task.fails), replied + (not task.fails)
            if not task.fails:
                yield task, staleness


def plain_step(w, change):
    return w + change


def momentum(rate, mu, nesterov=False):
    a = 0

    def step(w, change):
        nonlocal a
        g = -change
        a = mu * a + g
        return w - rate * (g + mu * a if nesterov else a)

    return step


def adaptive(kind, rate, beta1, beta2, tau):
    m = v = 0

    def step(w, change):
        nonlocal m, v
        m = beta1 * m + (1 - beta1) * change
        v = {
            "fedadagrad": v + change**2,
            "fedadam": beta2 * v + (1 - beta2) * change**2,
            "fedyogi": v - (1 - beta2) * change**2 * np.sign(v - change**2),
        }[kind]
        return w + rate * m / (np.sqrt(v) + tau)

    return step


def fedavg(world, rounds, m, over_all=False, ask=None, deadline=None, step=plain_step):
    w = world.start
    for _ in world.rounds(rounds):
        while len(world.busy) == K:
            world.receive(takes_late=False)
        for client in world.draw(ask or m):
            world.send(client, w)
        if not (replies := world.replies(m if ask else None, deadline)):
            continue
        if over_all:
            w = step(w, sum(world.p[task.client] * task.delta for task in replies))
        else:
            sizes = [world.n[task.client] for task in replies]
            w = step(w, np.average([task.model for task in replies], 0, sizes) - w)
    return w


def li_scheme_1(world, rounds, m):
    w = world.start
    for _ in world.rounds(rounds):
        drawn = list(world.random().choice(K, m, p=world.p))
        for client in set(drawn):
            world.send(client, w)
        if models := [task.model for task in world.replies() for _ in range(drawn.count(task.client))]:
            w = np.mean(models, 0)
    return w


def li_scheme_2(world, rounds, m):
    w = world.start
    for _ in world.rounds(rounds):
        for client in world.draw(m):
            world.send(client, w)
        if replies := world.replies():
            w = K / len(replies) * sum(world.p[task.client] * task.model for task in replies)
    return w


def scaffold(world, rounds, m, fewest=1):
    w, own = world.start, np.zeros((K, 3, 5))
    for _ in world.rounds(rounds):
        common = np.tensordot(world.p, own, 1)
        for client in world.draw(m):
            world.send(client, w, common - own[client])
        if len(replies := world.replies()) < fewest:
            continue
        for task in replies:
            own[task.client] += (w - task.model) / (STEPS * RATE) - common
        w = np.average([task.model for task in replies], 0, [world.n[task.client] for task in replies])
    return w


def fedasync(world, rounds, period, alpha, s, step=plain_step):
    w, tick = world.start, 0
    for _ in world.rounds(rounds):
        while True:
            if tick < world.next_due():
                world.now, tick = tick, tick + period
                for client in world.draw(1):
                    world.send(client, w)
                continue
            task, staleness = world.receive()
            if not task.fails:
                share = alpha * s(staleness)
                w = step(w, (1 - share) * w + share * task.model - w)
                break
    return w


def batched_fedasync(world, rounds, m, fraction, alpha):
    w = world.start
    for _ in world.rounds(rounds):
        for task, staleness in world.until_quorum(w, m, fraction):
            w = w + alpha * (1 - alpha) ** staleness * task.delta
    return w


def fedsemisync(world, rounds, m, fraction, alpha, a, step=plain_step):
    w = world.start
    for _ in world.rounds(rounds):
        for task, staleness in world.until_quorum(w, m, fraction):
            w = step(w, alpha * K * world.p[task.client] * (1 + staleness) ** -a * task.delta)
    return w


def fedcrdt(world, rounds, m, fraction, alpha, a):
    """The closed form, from every upload ever made."""
    w, filed = world.start, {}
    for _ in world.rounds(rounds):
        for task, staleness in world.until_quorum(w, m, fraction):
            filed.setdefault(task.round, []).append((task.model, world.n[task.client] * (1 + staleness) ** -a))
        averages = [sum(u * model for model, u in filed[r]) / sum(u for _, u in filed[r]) for r in sorted(filed)]
        t = len(averages)
        w = (1 - alpha) ** t * world.start
        w = w + sum(alpha * (1 - alpha) ** (t - r) * average for r, average in enumerate(averages, 1))
    return w


def fedbuff(world, rounds, concurrency, size, s, step=plain_step):
    w = world.start
    for _ in world.rounds(rounds):
        buffer = []
        while len(buffer) < size:
            for client in world.draw(concurrency - len(world.busy)):
                world.send(client, w)
            task, staleness = world.receive()
            buffer += [] if task.fails else [s(staleness) * task.delta]
        w = step(w, sum(buffer) / size)
    return w


def peers(world, rounds, edges, fewest=1):
    """The peers' mean model. Their own are left in `world.models`."""
    linked = np.zeros((K, K))
    for i, j in edges:
        linked[i, j] = linked[j, i] = 1
    metropolis = linked / (1 + np.maximum.outer(linked.sum(1), linked.sum(1)))
    models = np.array([world.start] * K)
    for _ in world.rounds(rounds):
        for client in range(K):
            world.send(client, models[client])
        if len(replies := world.replies()) < fewest:
            continue
        present = np.zeros(K)
        for task in replies:
            models[task.client], present[task.client] = task.model, 1
        mixing = metropolis * np.outer(present, present)
        models = np.tensordot(mixing + np.diag(1 - mixing.sum(1)), models, 1)
    world.models = models
    return models.mean(0)


def centralized(world, steps):
    w = world.start
    for _ in range(steps):
        w = w - RATE * sum(world.p[client] * world.gradient(w, client) for client in range(K))
    return w
