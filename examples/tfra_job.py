"""The TFRA job that wrote `data/tfra/`, the checkpoint that the third notebook imports.

TFRA needs an environment of its own, on Python 3.11:

    pip install tensorflow==2.16.2 tf-keras==2.16.0 tensorflow-recommenders-addons==0.8.1 'setuptools<80'
    TF_USE_LEGACY_KERAS=1 python examples/tfra_job.py
"""

import json

import tensorflow as tf
from ratings import DATA, load_ratings
from tensorflow_recommenders_addons import dynamic_embedding as de

RATINGS = 40_000
DIM = 5  # a bias and four factors


def table(name: str) -> de.keras.layers.Embedding:
    return de.keras.layers.Embedding(
        DIM,
        initializer=tf.keras.initializers.RandomUniform(-0.05, 0.05),
        devices=["/CPU:0"],
        kv_creator=de.CuckooHashTableCreator(saver=de.FileSystemSaver()),
        name=name,
    )


def main() -> None:
    tf.keras.utils.set_random_seed(0)
    ratings = load_ratings().take(slice(RATINGS))
    mean = float(ratings.rating.mean())

    ids = [tf.keras.Input((), dtype="int64") for _ in range(2)]
    user, movie = table("uid")(ids[0]), table("imdb_id")(ids[1])
    factors = tf.reduce_sum(user[:, 1:] * movie[:, 1:], axis=1)
    model = tf.keras.Model(ids, mean + user[:, 0] + movie[:, 0] + factors)
    model.compile(de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adagrad(1.0)), "mse")
    pairs = [ratings.user, ratings.movie]
    model.fit(pairs, ratings.rating, batch_size=64, epochs=3, verbose=2)

    folder = DATA / "tfra"
    de.train.DECheckpoint(model=model, optimizer=model.optimizer).write(str(folder / "ckpt"))
    facts = {"ratings": RATINGS, "mean": mean, "mse": model.evaluate(pairs, ratings.rating, 4000, verbose=0)}
    (folder / "job.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    main()
