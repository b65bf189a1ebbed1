"""The active learning loop, its strategies, and their Monte Carlo risk."""

from torchal.learning.pools.pool import Pool
from torchal.learning.pools.result import PoolResult
from torchal.learning.pools.sample import ErrorEstimate
from torchal.learning.pools.state import PoolState
from torchal.learning.pools.training import Trained
from torchal.learning.run.result import Result
from torchal.learning.run.state import RunError, State
from torchal.learning.simulation.replay import Replay
from torchal.learning.simulation.risk import Risk, conditional_risk, risk, simulate
from torchal.learning.strategies.ala import ALA, ALA2, PilotStage
from torchal.learning.strategies.auto.stage import AutoStage
from torchal.learning.strategies.auto.strategy import Auto
from torchal.learning.strategies.baselines import Fixed, Passive, SpaceFilling
from torchal.learning.strategies.sequential import Sequential
from torchal.learning.strategy import Batch, Look, Plan, Setting, Stage, Strategy
from torchal.learning.theory.asymptotics import Asymptotics
from torchal.learning.theory.sample_size import LabelCount, best_pilot, labels_needed
from torchal.learning.trainer import Trainer

__all__ = [
    "ALA",
    "ALA2",
    "Asymptotics",
    "Auto",
    "AutoStage",
    "Batch",
    "ErrorEstimate",
    "Fixed",
    "LabelCount",
    "Look",
    "Passive",
    "PilotStage",
    "Plan",
    "Pool",
    "PoolResult",
    "PoolState",
    "Replay",
    "Result",
    "Risk",
    "RunError",
    "Sequential",
    "Setting",
    "SpaceFilling",
    "Stage",
    "State",
    "Strategy",
    "Trained",
    "Trainer",
    "best_pilot",
    "conditional_risk",
    "labels_needed",
    "risk",
    "simulate",
]
