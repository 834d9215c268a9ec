"""A trial is a job, a launch and up to three faults. It must end as its reference does, and explain every failure."""

import json
import random
import re
import shutil
import signal
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from campaign.attempts import PHASES, Attempt, Launch, Plan, attempt
from campaign.faults import FAULTS, Fault, Scene, damage_a_file
from campaign.jobs import JOBS, Job
from campaign.outcomes import Outcome
from campaign.servers import BUCKET

_LAUNCHES = [Launch("DDP", 1), Launch("DDP", 1), Launch("DDP", 2), Launch("FSDP", 2)]
_STALLS = ("hanging", "suspended", "failing")
# Later, the workers are gone, and the small data has all been fetched.
_FITTING_PHASES: dict[str | None, tuple[str, ...]] = {"workers": ("a step", "evaluation"), "server": ("start-up",)}
_STALL_SECONDS = 3
_FAULTS_A_TRIAL = 3


class TrialFailed(Exception):
    pass


@dataclass
class Reference:
    outcome: Outcome
    calls: list[dict[str, int]]
    """Of each rank, by phase."""


@dataclass
class Campaign:
    folder: Path
    server: str
    references: dict[tuple[Job, Launch], Reference] = field(default_factory=dict)
    struck: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the kind of fault and what the run did about it."""

    def new_scene(self, name: str) -> Scene:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return Scene(self.folder / name, self.folder / "switches")

    def words(self, job: Job, scene: Scene) -> list[str]:
        return [*job.words(self.folder / "data", self.server), "--out", str(scene.run)]

    def reference(self, job: Job, launch: Launch) -> Reference:
        if (job, launch) not in self.references:
            scene = self.new_scene("reference")
            if (done := attempt(self.words(job, scene), launch, scene, counts=True)).codes != [0] * launch.processes:
                raise TrialFailed(f"the reference failed:\n{done.output[-3000:]}")
            calls = [json.loads((scene.folder / f"calls-{n}.json").read_text()) for n in range(launch.processes)]
            self.references[job, launch] = Reference(Outcome.of(scene.run), calls)
        return self.references[job, launch]


class Trial:
    def __init__(self, campaign: Campaign, seed: int, number: int) -> None:
        self._campaign, self._draw = campaign, (draw := random.Random(f"{seed}/{number}"))
        # Each kind in turn is a trial's first, and the job is drawn to suit it.
        first = list(FAULTS)[(seed + number) % len(FAULTS)]
        needs = FAULTS[first].needs
        name = draw.choice([name for name, job in JOBS.items() if job.has_a_server or needs != "server"])
        self._job = job = JOBS[name]
        launches = [own for own in _LAUNCHES if not (job.same_bits and own.strategy == "FSDP")]
        self._launch = draw.choice([own for own in launches if own.processes > 1 or needs != "ranks"])
        self._has_workers = needs == "workers" or draw.random() < 0.3
        self._has_a_store = needs == "store" or draw.random() < 0.1
        has = {"workers": self._has_workers, "store": self._has_a_store, "server": job.has_a_server, None: True}
        has["ranks"] = self._launch.processes > 1
        possible = [name for name, fault in FAULTS.items() if has[fault.needs]]
        self._faults = [first, *draw.choices(possible, k=_FAULTS_A_TRIAL - 1)]
        self._scene = campaign.new_scene("trial")
        self._words = campaign.words(job, self._scene) + (["--workers", "1"] if self._has_workers else [])
        self._words += ["--checkpoints", f"s3://{BUCKET}/{seed}-{number}"] if self._has_a_store else []
        self._is_exact = self._has_whole_logs = True
        self._damaged: list[tuple[Path, bytes]] = []
        self.story = [f"{name}, {self._launch}{', workers' * self._has_workers}{', a store' * self._has_a_store}"]

    def run(self) -> None:
        reference = self._campaign.reference(self._job, self._launch)
        for name in self._faults:
            if FAULTS[name].needs != "ranks" or self._launch.processes > 1:  # an earlier fault may have left only one
                self._suffer(name, reference)
        self._finish()
        if difference := Outcome.of(self._scene.run).difference(
            reference.outcome, self._is_exact, self._has_whole_logs
        ):
            raise TrialFailed(difference)

    def _plan(self, name: str, reference: Reference) -> Plan:
        draw, fault = self._draw, FAULTS[name]
        rank = draw.randrange(min(self._launch.processes, len(reference.calls)))
        phases = [phase for phase in PHASES if reference.calls[rank].get(phase)]
        phase = draw.choice([own for own in phases if own in _FITTING_PHASES.get(fault.needs, phases)])
        # A later start has fewer steps left.
        reach = reference.calls[rank][phase] // (1 if phase in ("start-up", "export") else _FAULTS_A_TRIAL)
        return Plan(name, phase, 1 + int(draw.random() * reach), rank, draw.random())

    def _suffer(self, name: str, reference: Reference) -> None:
        scene, fault, plan = self._scene, FAULTS[name], self._plan(name, reference)
        timeout = ["--stall-timeout", str(_STALL_SECONDS)] if name.startswith(_STALLS) else []
        scene.struck.unlink(missing_ok=True)
        done = attempt(self._words + timeout, self._launch, scene, plan)
        what = scene.struck.read_text() if scene.struck.exists() else None
        self.story.append(f"{name} in {plan.phase} on rank {plan.rank}: {what or 'did not strike'}; exit {done.codes}")
        if name == "file damaged in a run" and what:
            self._note_the_damage(what)
        ending = self._judge(done, fault if what else None)
        if scene.moved.exists() and scene.run.exists():
            raise TrialFailed(f"it made the moved folder anew: {[path.name for path in scene.run.rglob('*')]}")
        scene.remove_the_causes()
        if name == "file damaged between runs" and (what := damage_a_file(scene, random.Random(plan.seed))):
            self._note_the_damage(what)
            self.story.append(what)
        if name == "another process count":
            self._launch = Launch("DDP", 3 - self._launch.processes)
            self._is_exact &= self._job.same_bits
        if what:
            self._campaign.struck[name, ending] += 1

    def _note_the_damage(self, what: str) -> None:
        path = self._scene.folder / what.partition(" ")[2]
        self._damaged.append((path, (self._scene.folder / "copy").read_bytes()))
        self._has_whole_logs &= not re.search(r"metrics\.jsonl|tensorboard", what)

    def _judge(self, done: Attempt, fault: Fault | None) -> str:
        def fail(why: str) -> TrialFailed:
            return TrialFailed(f"{why}:\n{done.output[-6000:]}")

        if re.search(r"^Traceback", re.sub(r"Exception ignored .*\nTraceback", "", done.output), re.MULTILINE):
            raise fail("it printed a traceback")
        if not any(done.codes):
            if None in done.codes:
                raise fail("it hung")
            return "finished"
        if fault and fault.may_be_fatal and -signal.SIGKILL in done.codes:
            return "died"
        if any(code and code < 0 for code in done.codes):
            raise fail("it crashed")
        if fault and fault.cause and re.search(fault.cause, done.output):
            return "stopped" if 75 in done.codes else "named the cause"
        if re.search("by the stop file", done.output):  # it came too late for the start before
            return "stopped"
        if not fault and f"--stall-timeout {_STALL_SECONDS}:" in done.output:  # a busy machine, before any fault
            return "named the cause"
        if self._put_back_what_is_named(done.output):
            return "named the cause"
        raise fail("it failed without naming the cause")

    def _put_back_what_is_named(self, output: str) -> bool:
        """The remedy for damage that a run cannot mend."""
        said = "\n".join(line for line in output.splitlines() if line.startswith("error"))
        named = [(path, content) for path, content in self._damaged if path.name in said and "ut back" in said]
        for path, content in reversed(named):
            path.write_bytes(content)
        return bool(named)

    def _finish(self) -> None:
        """With no fault planned. What earlier ones left may still stop it, and must be named."""
        for _ in range(_FAULTS_A_TRIAL + 1):
            done = attempt(self._words, self._launch, self._scene)
            self.story.append(f"no fault; exit {done.codes}")
            if self._judge(done, None) == "finished":
                return
        raise TrialFailed(f"the run does not go on:\n{done.output[-3000:]}")
