"""The lines of the log. docs/formats.md says what each field means."""

from typing import Annotated

from msgspec import Meta, Struct

from harl.core.goal import Goal
from harl.core.json_lines import Json
from harl.core.profile import KernelTime
from harl.targets.text import TargetConfig

Seconds = Annotated[float, Meta(gt=0, lt=1e9)]
Elapsed = Annotated[float, Meta(gt=-1e9, lt=1e9)]
Bytes = Annotated[int, Meta(ge=0, le=2**62)]
Trace = Annotated[list[list[Json]], Meta(min_length=2, max_length=2)]
StockRecord = tuple[Trace, list[float] | None, TargetConfig | None, Json]
"""MetaSchedule's: a trace, its timings, its target and its arguments."""


class Entry(Struct, kw_only=True, tag_field="kind", tag=lambda name: name[:-5].lower()):
    """`TrialEntry` is of the kind `trial`, and so on."""

    run: str | None = None


class WorkloadEntry(Entry, kw_only=True):
    id: str
    name: str | None = None
    module: str


class Conditions(Struct):
    """What a task's timings depend on, beside its workload and its target."""

    cold_weights: tuple[int, ...] = ()
    vector_maths: bool = False
    passes: str | None = None
    gpu: str | None = None


class TaskEntry(Entry, kw_only=True):
    id: str
    workload: str
    target: TargetConfig
    threads: int
    arguments: list[Json]
    conditions: Conditions | None = None


class RunEntry(Entry, kw_only=True):
    id: str
    began_at: float
    harl: str
    tvm: str
    seed: int | None = None


class ScheduleEntry(Entry, kw_only=True):
    id: str
    task: str
    trace: Trace
    latency_s: Seconds | None
    workspace_bytes: Bytes | None = None
    traffic_bytes: Bytes | None = None
    margin: Annotated[float, Meta(ge=1)] = 1.0
    samples_s: tuple[float, ...] = ()


class TrialEntry(ScheduleEntry, kw_only=True):
    error: str | None
    transient: bool | None = None
    check: str | None = None
    rival_samples_s: tuple[float, ...] = ()
    sketch: str | None = None
    origin: str | None = None
    program: str | None = None
    predicted_s: float | None = None
    device: str
    finished_at_s: Elapsed
    seconds: dict[str, Elapsed] = {}


class PredictionEntry(ScheduleEntry, kw_only=True):
    sketch: str | None = None


class Effort(Struct):
    """Of the longest run that has tuned a task, over all of its tasks."""

    seconds: Annotated[float, Meta(ge=0)] = 0.0
    trials: Bytes = 0


class CachedEntry(ScheduleEntry, kw_only=True):
    sketch: str | None = None
    effort: Effort


class TranslationEntry(ScheduleEntry, kw_only=True):
    source: str


class DefaultEntry(ScheduleEntry, kw_only=True):
    reordered: bool = False


class RejectionEntry(Entry, kw_only=True):
    task: str
    source: str
    error: str


class WinnerEntry(Entry, kw_only=True):
    task: str
    goal: Goal = Goal()
    source: str
    latency_s: Seconds
    samples_s: tuple[float, ...] = ()
    device: str | None = None
    inputs: str | None = None


class ChoiceEntry(Entry, kw_only=True):
    ways: list[list[str]]
    latencies_s: list[Seconds]


class AgentEntry(Entry, kw_only=True):
    task: str | None = None
    reward: float | None = None
    kl: float | None = None
    clip_fraction: float | None = None
    entropy: float | None = None
    value_loss: float | None = None
    explained_variance: float | None = None


class Share(Struct):
    """One distinct subgraph's part in a network."""

    name: str
    task: str | None
    calls: Bytes | Annotated[float, Meta(ge=0, lt=1e18)]
    """A variant has its share of its kernel's."""
    latency_s: Seconds | None


class NetworkEntry(Entry, kw_only=True):
    name: str
    latency_s: Seconds | None
    subgraphs: list[Share]
    profile: list[KernelTime] = []


class SweepEntry(Entry, kw_only=True):
    name: str
    sizes: list[dict[str, Annotated[int, Meta(ge=1, lt=2**31)]]]
    latencies_s: list[Seconds]
    library: str | None = None
    library_s: list[Seconds] = []
    flops: list[Annotated[float, Meta(ge=0)]] = []


class EndEntry(Entry, kw_only=True):
    stopped: str
    seconds: dict[str, Elapsed] = {}


class StockEntry(Entry, kw_only=True):
    id: str
    workload: str
    record: StockRecord


class UnreadableEntry(Entry, kw_only=True):
    file: str
    line: int
    text: str


_ALL: list[type[Entry]] = [*Entry.__subclasses__(), *ScheduleEntry.__subclasses__()]
KINDS = {kind.__struct_config__.tag: kind for kind in _ALL if kind is not ScheduleEntry}
