"""The active learning loop, its strategies, and their Monte Carlo risk."""

from torchal.learning.ala import ALA, ALA2, PilotStage
from torchal.learning.auto import Auto, AutoStage
from torchal.learning.baselines import Fixed, Passive
from torchal.learning.monte_carlo import Risk, conditional_risk, risk, simulate
from torchal.learning.planning import LabelCount, best_pilot, labels_needed
from torchal.learning.replay import Replay
from torchal.learning.sequential import Sequential
from torchal.learning.strategy import Batch, Plan, Setting, Stage, Strategy
from torchal.learning.theory import Asymptotics
from torchal.learning.trainer import Result, RunError, State, Trainer

__all__ = [
    "ALA",
    "ALA2",
    "Asymptotics",
    "Auto",
    "AutoStage",
    "Batch",
    "Fixed",
    "LabelCount",
    "Passive",
    "PilotStage",
    "Plan",
    "Replay",
    "Result",
    "Risk",
    "RunError",
    "Sequential",
    "Setting",
    "Stage",
    "State",
    "Strategy",
    "Trainer",
    "best_pilot",
    "conditional_risk",
    "labels_needed",
    "risk",
    "simulate",
]
