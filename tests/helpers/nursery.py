"""Runs jobs from `mishaps`, several at a time, with no launcher to stop their ranks for them.

Each rank is forked from this script and ends as a script does, through `sys.excepthook` and `atexit`. A child of
`multiprocessing` would not. Its output and its end are written to its job's folder.
"""

import gc
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import accelerate_kt.prepare.steps  # noqa: F401  (once, not in each rank)
from helpers import mishaps
from helpers.ranks import become_rank, free_port

AT_A_TIME = 12
LIMIT = 120 + 4 * mishaps.SLOW


class Job:
    def __init__(self, folder, size):
        self.folder, self.pids, self.ends, self.start = folder, [], {}, time.monotonic()
        folder.mkdir()
        port = free_port()
        for rank in range(size):
            self.pids.append(os.fork() or self._run(rank, size, port))

    def _run(self, rank, size, port):
        os.chdir(self.folder)
        os.dup2(os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        become_rank(rank, size, port)
        getattr(mishaps, self.folder.name)()
        sys.exit()

    def is_over(self):
        for rank, pid in enumerate(self.pids):
            if rank not in self.ends and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                self.ends[rank] = os.waitstatus_to_exitcode(ended[1]), time.time()
        left = [psutil.Process(pid) for rank, pid in enumerate(self.pids) if rank not in self.ends]
        if time.monotonic() - self.start > LIMIT:
            for process in left:
                process.kill()
        elif self.ends and self.folder.name == "machine_lost":  # it comes back, to find that the job has stopped
            for process in left:
                with suppress(psutil.Error):
                    for each in (*process.children(), process):
                        each.send_signal(signal.SIGCONT)
        if not left:
            (self.folder / "ends.json").write_text(json.dumps([end for _, end in sorted(self.ends.items())]))
        return not left


def main(folder, sizes):
    mishaps.build("qwen", "lora")  # imports its family
    gc.freeze()  # or each rank takes a second to end
    os.environ.update(
        ACCELERATE_USE_KT="1",
        ACCELERATE_KT_TIMEOUT=str(mishaps.TIMEOUT),
        ACCELERATE_USE_FSDP="true",
        FSDP_VERSION="2",
        FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
    )
    waiting, running = list(sizes.items()), []
    while waiting or running:
        if waiting and len(running) < AT_A_TIME:
            name, size = waiting.pop(0)
            running.append(Job(folder / name, size))
        time.sleep(0.05)
        running = [job for job in running if not job.is_over()]


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
