"""Scriptable models with branches and loops, each with the inputs that take it down different paths."""

import math

import torch
from torch import Tensor, nn

from tests.frontend.followed import LENGTHS, ROWS, SIGNS, X

MODELS = {}


def called_with(calls, dynamic_shapes=None):
    def register(model):
        MODELS[model.__name__] = model, calls, dynamic_shapes
        return model

    return register


@called_with(LENGTHS, ROWS)
class BreaksAndContinues(nn.Module):
    def forward(self, x):
        total = torch.zeros(3)
        for i in range(x.size(0)):
            if x[i, 0] < 0:
                continue
            if total.sum() > 2:
                break
            total += x[i]
        return total


@called_with(SIGNS)
class ReturnsEarly(nn.Module):
    def forward(self, x):
        for i in range(4):
            x = x * 1.5
            if x.norm() > 20:
                return x, i
        return -x, -1


@called_with(LENGTHS, ROWS)
class BranchesOnSizes(nn.Module):
    def forward(self, x):
        if x.size(0) > 4 and x.size(1) == 3:
            return x[:5] + x[4]
        return x.squeeze(0).unsqueeze(0) * 7 if x.size(0) == 1 else x * 2


@called_with(SIGNS)
class Grows(nn.Module):
    def forward(self, x):
        rows = torch.empty(0)
        while rows.numel() < int(x.abs().sum()) + 1:
            rows = torch.cat([rows, x[:1] * rows.numel()])
        return rows


@called_with(SIGNS)
class ChangesStateAndInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        first = x[0]
        if x.sum() > 0:
            self.calls += 1
            x.mul_(2)
            self.total = self.total + first
        while x.abs().max() > 1:
            x /= 2
        return first + self.calls + self.total


@called_with(SIGNS)
class ChangesItsInputOnOnePath(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        if x.sum() > 0:
            x = self.norm(x)
        x += self.norm.running_mean
        return x


@called_with(LENGTHS, ROWS)
class FillsRows(nn.Module):
    def forward(self, x):
        filled = torch.zeros_like(x)
        for i in range(1, x.size(0)):
            filled[i] = filled[i - 1] + x[i : i + 1].sum(0)
            for j in range(i):
                filled[j, 0] += 1
        return filled


@called_with(SIGNS)
class GuardsAnEmptySelection(nn.Module):
    def forward(self, x):
        positive = x[x > 0]
        return positive.max() + positive[0] if positive.numel() > 0 else torch.zeros(())


@called_with(LENGTHS, ROWS)
class KeepsAnOptional(nn.Module):
    def forward(self, x):
        best: Tensor | None = None
        for row in x:
            if best is None or bool(row.sum() > best.sum()):
                best = row
        assert best is not None
        return best


@called_with(LENGTHS, ROWS)
class Recurs(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(3, 5)

    def forward(self, x):
        steps, state = x.unsqueeze(1).unbind(0), torch.zeros(1, 5)
        history: list[Tensor] = []
        for i in range(len(steps)):
            state = self.cell(steps[i], state)
            history += [state]
        return torch.stack(history, 1), torch.cat(history), history[-1], len(history)


@called_with(LENGTHS, ROWS)
class GathersRaggedRows(nn.Module):
    def forward(self, x):
        kept, places = [], torch.jit.annotate(list[int], [])
        for i, row in enumerate(x):
            kept.append(row[row > 0])
            if row[0] > 0:
                places.append(i)
        return torch.cat(kept), torch.tensor(places, dtype=torch.int64)


@called_with([torch.tensor(n) for n in (6, 1, 27)])
class ComputesWithNumbers(nn.Module):
    def forward(self, start):
        n, steps, mean = int(start), torch.tensor(0), 1.0
        while n != 1 and int(steps) < 50:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
            mean = (mean + math.log(n)) / 2
        return steps, mean, math.floor(mean), mean % 2


@called_with([X, X * math.nan])
class ComparesWithNan(nn.Module):
    def forward(self, x):
        error, turns = x.abs().sum().item(), 0
        while not error < 1 and turns < 9:
            error, turns = error / 2, turns + 1
        return turns


@called_with(SIGNS)
class MeetsInOneTypeLater(nn.Module):
    def forward(self, x):
        y = x.long() if x.sum() > 0 else x
        return y * 0.5


@called_with(SIGNS)
class RoutesToExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])

    def forward(self, x):
        result, choice = torch.zeros_like(x), x.argmax(1)
        for i, expert in enumerate(self.experts):
            chosen = choice == i
            if chosen.any():
                result[chosen] = expert(x[chosen])
        return result, [x, -x, x * 3][int(choice[0])]
