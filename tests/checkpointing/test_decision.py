import pytest

from keras_kv_ckpt import CheckpointError
from keras_kv_ckpt.training.checkpointing.decision import Verdict, decide
from keras_kv_ckpt.training.checkpointing.record import Progress

TUESDAY = {"run": "tue", "earlier_runs": ("mon",)}


@pytest.mark.parametrize(
    ("saved", "call", "verdict"),
    [
        (None, {}, "START"),
        (None, {"run": "mon"}, "START"),
        (Progress(epoch=2, batch=7), {}, "RESUME"),
        (Progress(epoch=3), {"epochs": 4}, "RESUME"),
        (Progress(epoch=1, stopped_early=True), {}, "RESUME"),
        (Progress(epoch=1, fit=1), {"fit": 1}, "RESUME"),
        (Progress(epoch=1), {"is_live": True}, "START"),
        (Progress(epoch=3), {"run": "mon"}, "START"),
        (Progress(**TUESDAY, epoch=1), {"run": "tue"}, "RESUME"),
        (Progress(**TUESDAY, epoch=1), {"run": "tue", "is_live": True}, "RESUME"),
        (Progress(**TUESDAY, epoch=3), {"run": "tue"}, "FINISHED"),
        (Progress(**TUESDAY, epoch=1, stopped_early=True), {"run": "tue", "stops_early": True}, "FINISHED"),
        (Progress(**TUESDAY, epoch=1), {"run": "mon"}, "FOLLOWED"),
        (Progress(**TUESDAY, epoch=1), {"run": "wed"}, "START"),
    ],
)
def test_verdicts(saved, call, verdict):
    assert decide(saved, **{"run": None, "epochs": 3} | call) is Verdict[verdict]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (Progress(epoch=3), "3 of the 3 epochs"),
        (Progress(epoch=1, fit=1), "a later `fit`"),
        (Progress(epoch=1, stopped_early=True), "`EarlyStopping` has ended"),
        (Progress(**TUESDAY, epoch=1), "the run 'tue'"),
    ],
)
def test_without_a_label_a_retry_and_new_data_look_alike(saved, cause):
    with pytest.raises(CheckpointError, match=rf"{cause}.*run=.*kv\.restore"):
        decide(saved, run=None, epochs=3, stops_early=True)
