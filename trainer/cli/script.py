"""The command line of any training script."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NoReturn

from trainer.cli.arguments import Mode, parse
from trainer.cli.early_stop import answering_stops
from trainer.config import Config
from trainer.errors import Stopped, TrainerError
from trainer.messages import flush_or_drop, output_may_be_lost, require_written_output, say, write_line
from trainer.process.host import owning_the_process
from trainer.process.other_launchers import missing_variables
from trainer.task import Build, Loop


def main(build: Build, config: type[Config] | Config = Config, loop: Loop | None = None) -> NoReturn:
    """Parse the flags of `config` (a class, or an instance that holds the defaults), train, and exit."""
    exit_after(answering_stops()(lambda: run(build, *parse(config, sys.argv[1:]), loop)))


def run(build: Build, config: Config, mode: Mode, loop: Loop | None = None) -> None:
    from trainer.loop import train
    from trainer.process.stopping import StoppedAtTheEnd

    if not (mode.check or mode.profile or mode.find_lr or mode.replay is not None):
        # A run's output is its folder, so its lines may be lost. A given loop may have more to do after its run.
        with output_may_be_lost(), nullcontext() if loop else suppress(StoppedAtTheEnd):
            (loop or train)(build, config)
        return
    if "RANK" in os.environ:
        from trainer.process.launcher import leave_the_others

        if os.environ["RANK"] != "0":
            return
        leave_the_others()
        say("this runs in one process, whatever the launch")
    if mode.replay is not None:
        from trainer.cli.replay import replay

        replay(build, config, mode.replay)
    elif mode.find_lr:
        from trainer.cli.rate_finder import find_rate

        find_rate(build, config, loop or train)
    elif mode.profile:
        from trainer.cli.profile import profile

        profile(build, config, loop or train)
    else:
        from trainer.cli.checks import check

        check(build, config, loop)


def exit_after(work: Callable[[], object]) -> NoReturn:
    """Take the process over. Exit 0 finished, 2 bad input, 75 stopped, 130 interrupted, 1 anything else."""
    rank = os.environ.get("RANK", "0")
    try:
        os.environ.update(missing_variables())
        rank = os.environ.get("RANK", "0")
        try:
            with owning_the_process():
                work()
        except SystemExit as leaving:  # as after --help
            if leaving.code:
                raise
        require_written_output()
    except KeyboardInterrupt:
        write_line("interrupted; the run goes on from its last checkpoint", sys.stderr)
        _exit_now(130)
    except TrainerError as error:
        if rank != "0":
            # If the main process has the same error it says so, and the launcher ends this one before it repeats it.
            time.sleep(2)
        if not isinstance(error, Stopped):
            write_line(f"error{f' on rank {rank}' * (rank != '0')}: {error}", sys.stderr)
        else:
            write_line(str(error) if rank == "0" else f"rank {rank} {error}", sys.stdout)
        _exit_now(error.exit_code)
    except BrokenPipeError:  # `trainer predict ... | head`
        _exit_now(1)
    except Exception:
        if "RANK" not in os.environ:
            raise
        write_line(f"rank {rank} failed:\n{traceback.format_exc()}", sys.stderr)
        _exit_now(1)
    sys.exit(0)


def _exit_now(code: int) -> NoReturn:
    """An orderly exit can wait for ever on ranks that are gone, or on a read that is still retrying."""
    for stream in (sys.stdout, sys.stderr):
        flush_or_drop(stream)
    if "RANK" in os.environ or code == 130:
        os._exit(code)
    sys.exit(code)
