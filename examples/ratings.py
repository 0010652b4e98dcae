"""Loads the MovieTweetings data in `examples/data`.

```python
train, test = split_by_time(load_ratings())
model.fit({"user": train.user, "movie": train.movie}, train.rating)
```
"""

import csv
import lzma
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DATA = Path(__file__).parent / "data"


class Ratings(NamedTuple):
    """Columns, oldest rating first. `rating` runs from 0 to 10, and `time` is in Unix seconds."""

    user: NDArray[np.int64]
    movie: NDArray[np.int64]
    rating: NDArray[np.float32]
    time: NDArray[np.int64]

    def take(self, which: slice | NDArray[np.int64] | NDArray[np.bool_]) -> "Ratings":
        return Ratings(self.user[which], self.movie[which], self.rating[which], self.time[which])


class Movie(NamedTuple):
    title: str
    genres: tuple[str, ...]


def load_ratings() -> Ratings:
    with lzma.open(DATA / "ratings.csv.xz", "rt", encoding="utf-8") as file:
        user, movie, rating, time = np.loadtxt(file, np.int64, delimiter=",", skiprows=1).T.copy()
    return Ratings(user, movie, rating.astype(np.float32), time)


def load_movies() -> dict[int, Movie]:
    """Every film that has a rating, by its id."""
    with lzma.open(DATA / "movies.csv.xz", "rt", encoding="utf-8", newline="") as file:
        return {
            int(row["movie_id"]): Movie(row["title"], tuple(filter(None, row["genres"].split("|"))))
            for row in csv.DictReader(file)
        }


def split_by_time(ratings: Ratings, train_share: float = 0.8) -> tuple[Ratings, Ratings]:
    """The earlier ratings and the later ones, among which are many new users and films."""
    cut = round(train_share * len(ratings.rating))
    return ratings.take(slice(cut)), ratings.take(slice(cut, None))
