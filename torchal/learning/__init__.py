"""The active learning loop, its strategies, and their Monte Carlo risk."""

from torchal.learning.simulation.replay import Replay
from torchal.learning.simulation.risk import Risk, conditional_risk, risk, simulate
from torchal.learning.strategies.ala import ALA, ALA2, PilotStage
from torchal.learning.strategies.auto.strategy import Auto, AutoStage
from torchal.learning.strategies.baselines import Fixed, Passive
from torchal.learning.strategies.sequential import Sequential
from torchal.learning.strategy import Batch, Plan, Setting, Stage, Strategy
from torchal.learning.theory.asymptotics import Asymptotics
from torchal.learning.theory.sample_size import LabelCount, best_pilot, labels_needed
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
