"""Real workers on loopback ports. Each calls a function of `tests.distribute.jobs`."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.processes import ROOT
from tests.servers import free_ports

_MAIN = """
import pickle, sys
from tests.distribute import jobs
result = jobs.run(*pickle.loads(bytes.fromhex(sys.argv[2])))
with open(sys.argv[1], "wb") as file:
    pickle.dump(result, file)
"""


class Cluster:
    def __init__(self, count, job, chief=False, **arguments):
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, str(i)) for i in range(count)]
        hosts = [f"127.0.0.1:{port}" for port in free_ports(count)]
        cluster = {"chief": hosts[:1], "worker": hosts[1:]} if chief else {"worker": hosts}
        tasks = [{"type": kind, "index": i} for kind, members in cluster.items() for i in range(len(members))]
        self.processes = []
        for task, file in zip(tasks, self._files, strict=True):
            with open(file.with_suffix(".log"), "w") as log:
                self.processes.append(
                    subprocess.Popen(
                        [sys.executable, "-c", _MAIN, file, pickle.dumps((job, arguments)).hex()],
                        env=os.environ | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})},
                        cwd=ROOT,
                        stdout=log,
                        stderr=log,
                    )
                )

    def wait(self, timeout=400):
        """Each worker's exit code and output. A worker that hangs fails the test."""
        try:
            codes = [process.wait(timeout) for process in self.processes]
        finally:
            for process in self.processes:
                process.kill()
        return codes, [file.with_suffix(".log").read_text() for file in self._files]

    def results(self):
        codes, logs = self.wait()
        assert not any(codes), "\n----\n".join(log[-3000:] for log in logs)
        return [pickle.loads(file.read_bytes()) for file in self._files]
