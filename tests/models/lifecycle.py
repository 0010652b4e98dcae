"""What every trained model must survive."""

import keras
import numpy as np
import tensorflow as tf

import keras_kv_ckpt as kv


def batches(data, size=1024):
    """`data` in a fixed order."""
    return tf.data.Dataset.from_tensor_slices(data).batch(size)


def fit(model, data, **options):
    return model.fit(data, shuffle=False, verbose=0, **options).history


def state_of(model):
    """The dense weights, and each table's keys, counts, rows and slots in the order of its keys."""
    arrays = []
    for weight in model.weights:
        if isinstance(weight, kv.KvVariable):
            [rows] = weight.table.items()
            order = np.argsort(rows.keys)
            arrays += [
                column[order] for column in (rows.keys, rows.counts, rows.values, *rows.slots.values())
            ]
        else:
            arrays.append(weight.numpy())
    return arrays


def assert_copies_train_alike(model, untrained, more_data, folder):
    """Copies `model` by our route, into `untrained`, and by Keras's. More training keeps all three equal."""
    kv.save(model, folder / "saved")
    kv.restore(untrained, folder / "saved")
    model.save(folder / "model.keras")
    copies = [untrained, keras.models.load_model(folder / "model.keras")]

    before = state_of(model)
    for each in (model, *copies):
        fit(each, more_data)
    after = state_of(model)
    assert not all(map(np.array_equal, before, after))
    for copy in copies:
        np.testing.assert_equal(state_of(copy), after)


def assert_export_predicts_alike(model, inputs, folder):
    kv.export(model, folder / "export")
    served = tf.saved_model.load(str(folder / "export"))
    expected = model(inputs)
    assert np.std(expected) > 0
    np.testing.assert_allclose(served.serve(inputs), expected, rtol=1e-5, atol=1e-5)
