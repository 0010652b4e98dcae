import json
from typing import NamedTuple

import pytest

from keras_kv_ckpt.checkpoint.manifest import Ranking
from keras_kv_ckpt.cli import main
from tests.publish.helpers import Run


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def fails(self, code, *phrases):
        """Asserts an exit code, and one line of error that has each phrase."""
        assert self.code == code, self
        [line] = self.err.splitlines()
        assert line.startswith("kv-ckpt: ")
        assert all(phrase in line for phrase in phrases), line


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KV_CKPT_REDIS_URL", raising=False)
    return lambda *arguments: Result(main(map(str, arguments)), *capsys.readouterr())


@pytest.fixture
def run(tmp_path):
    """`ckpt` has a full checkpoint of step 1 and increments of steps 2 and 3. The best is 2."""
    run, ranking = Run(tmp_path / "ckpt"), Ranking("val_loss", "min")
    run.checkpoints = [
        run.save(ranking=ranking, score=0.5),
        run.change([1, 2, -5], [3]).save(ranking=ranking, score=0.25),
        run.change([-(2**63), 2], [4]).save(ranking=ranking, score=0.75, metadata={"day": "lundi é"}),
    ]
    return run
