"""Pipelines to one Redis server. No error from here shows a password."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from keras_kv_ckpt.errors import missing_extra

if TYPE_CHECKING:
    from redis import Redis

IN_FLIGHT = 8
"""How many commands may await their reply. It keeps the server busy and its buffers small."""

_DEFAULTS = {"protocol": 2, "socket_connect_timeout": 10, "socket_timeout": 60}
_ADVICE = {
    "OutOfMemoryError": "A full version needs room beside the one that is served. Raise `maxmemory`.",
    "ReadOnlyError": "Publish to the primary.",
}
_CLUSTER_ERRORS = ("MovedError", "ClusterDownError", "ClusterCrossSlotError")


class PublishError(Exception):
    """Redis cannot be reached, refuses a command, or does not hold what was asked for."""


class Server:
    """Sends encoded commands over the connections of a redis-py pool. Any number of threads may share it."""

    def __init__(self, server: "str | Redis") -> None:
        try:
            import redis
        except ImportError as error:
            raise ImportError(missing_extra("redis", "redis-py")) from error
        self._failures = redis.RedisError
        self._is_ours = not isinstance(server, redis.Redis)
        self._pool: Any = server.connection_pool if isinstance(server, redis.Redis) else _pool_of(server)
        options = self._pool.connection_kwargs
        self._password = options.get("password")
        place = f"{options['host']}:{options.get('port', 6379)}" if "host" in options else options.get("path")
        self.name = f"Redis at {place}/{options.get('db', 0)}" if place else "Redis"

    def call(self, command: bytes) -> Any:
        [reply] = self.stream([command])
        return reply

    def stream(self, commands: Iterable[bytes], in_flight: int = IN_FLIGHT) -> Iterator[Any]:
        """Yields the reply to each command, in order, while later ones are on their way."""
        with self._connection() as connection:
            waiting = 0
            for command in commands:
                connection.send_packed_command([command], check_health=False)
                if waiting < in_flight - 1:
                    waiting += 1
                else:
                    yield _read(connection)
            for _ in range(waiting):
                yield _read(connection)

    def close(self) -> None:
        if self._is_ours:
            self._pool.disconnect()

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            connection = self._pool.get_connection()
            try:
                yield connection
            except BaseException:
                connection.disconnect()  # its unread replies must not reach the next caller
                raise
            finally:
                self._pool.release(connection)
        except self._failures as error:
            raise PublishError(self._explain(error)) from None

    def _explain(self, error: Exception) -> str:
        kind, cause = type(error).__name__, re.sub(r" script: [0-9a-f]{40}.*", "", str(error)).rstrip(".")
        if kind in _CLUSTER_ERRORS:
            return f"{self.name} is part of a Redis Cluster, which is not supported. Use a single primary."
        if isinstance(self._password, str) and self._password:  # a server may quote a command that it refuses
            cause = cause.replace(f"'{self._password}'", "'***'").replace(f"`{self._password}`", "`***`")
        return f"{self.name}: {cause}. {_ADVICE.get(kind, '')}".rstrip()


def _read(connection: Any) -> Any:
    reply = connection.read_response(disable_decoding=True)
    if isinstance(reply, list) and reply:  # a transaction returns its errors; ours have two commands
        for part in (reply[0], reply[-1]):
            if isinstance(part, Exception):
                raise part
    return reply


def _pool_of(url: object) -> Any:
    from redis import ConnectionPool

    try:
        if isinstance(url, str) and _is_unambiguous(url):
            pool = ConnectionPool.from_url(url, **_DEFAULTS)
            pool.connection_class(**pool.connection_kwargs)  # refuses unknown options, and does not connect
            return pool
    except (TypeError, ValueError):
        pass  # the message may quote a part of the password
    raise ValueError(
        "The Redis URL must look like redis://[user:password@]host[:port][/db], rediss://... or "
        "unix://path, with no options but redis-py's. In a password, write @ / ? # [ ] % as "
        "%40 %2F %3F %23 %5B %5D %25."
    )


def _is_unambiguous(url: str) -> bool:
    """redis-py would read a mistyped host as localhost, and a mistyped database as number 0."""
    parts = urlsplit(url)
    if "#" in url or "@" in parts.path + parts.query:
        return False
    if parts.scheme == "unix":
        return bool(parts.path)
    return bool(parts.hostname and re.fullmatch(r"/?[0-9]*/?", parts.path))
