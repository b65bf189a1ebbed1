"""The ask-and-tell loop on a batch of replicates. `Trainer` and `risk` both run this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.learning.strategy import Batch, Plan, Setting, Strategy
from torchal.numerics.streams import Streams


@dataclass(frozen=True)
class Loop:
    setting: Setting
    strategy: Strategy

    def __post_init__(self) -> None:
        self.strategy.prepare(self.setting)

    def begin(self, seed: int, replicates: range) -> Batch:
        """A batch with no labels and no plan."""
        model, population, budget = self.setting.model, self.setting.population, self.setting.budget
        streams = Streams(seed, replicates, model.device)
        shape = (-1, budget, *population.row_shape)
        arrivals = streams.draw(
            "population",
            lambda generator, count: population.sample(generator, count * budget).reshape(shape),
        )
        no_x = arrivals[:, :0]
        no_y = model.start.new_empty(len(replicates), 0, model.output_count)
        return Batch(streams, Observations(no_x, no_y), arrivals, no_x)

    def adopt(self, batch: Batch) -> Batch:
        """Another loop's batch, with its labels and its queue, as given to this one."""
        fresh = self.begin(batch.streams.seed, batch.streams.replicates)
        return replace(batch, arrivals=fresh.arrivals, given=batch.asked.shape[1], looks=())

    def plan(self, batch: Batch) -> Batch:
        """The batch with inputs in its queue, unless its budget is spent."""
        if batch.waiting or batch.labels == self.setting.budget:
            return batch
        inputs, look = self._checked(self.strategy.plan(self.setting, batch), batch)
        batch = enqueued(batch, inputs)
        return replace(batch, looks=(*batch.looks, look)) if look else batch

    def _checked(self, plan: Plan, batch: Batch) -> Plan:
        """A user's strategy could otherwise overspend unnoticed, or never finish."""
        name, left = type(self.strategy).__name__, self.setting.budget - batch.labels
        if not isinstance(plan, Plan):
            raise TypeError(f"{name}.plan returned a {type(plan).__name__}; return Plan(inputs).")
        shape, (replicates, _, *row) = plan.inputs.shape, batch.arrivals.shape
        count = shape[1] if len(shape) > 1 else 0
        if shape != (replicates, count, *row) or not 0 < count <= left:
            wanted = ", ".join(map(str, [replicates, "m", *row]))
            raise ValueError(
                f"{name}.plan returned inputs of shape {tuple(shape)}; return ({wanted}), with m "
                f"from 1 to the {left} labels that are left."
            )
        return plan._replace(inputs=plan.inputs.to(batch.arrivals))


def enqueued(batch: Batch, inputs: Tensor) -> Batch:
    """The batch, which has no queue, with these inputs, (R, m, ...), as its queue."""
    asked = torch.cat([batch.asked, inputs], 1)
    return replace(batch, asked=asked, waiting=tuple(range(batch.labels, asked.shape[1])))


def recorded(batch: Batch, x: Tensor, y: Tensor, ids: Sequence[int] | None = None) -> Batch:
    """Add labels, (R, m, c), for inputs `x` that answer these `ids`, or else the whole queue."""
    data = Observations(torch.cat([batch.data.x, x], 1), torch.cat([batch.data.y, y], 1))
    waiting = () if ids is None else tuple(sorted({*batch.waiting} - {*ids}))
    told = batch.waiting if ids is None else tuple(ids)
    return replace(batch, data=data, ids=batch.ids + told, waiting=waiting)
