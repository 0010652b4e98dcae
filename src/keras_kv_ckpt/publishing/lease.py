"""The right to change a model in Redis, and each change that it allows.

The lease only keeps a second publisher from starting. Safety rests on the fence: every change checks, in
the same atomic step, that its publisher is still the last to have claimed the model.
"""

import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

import msgspec

from keras_kv_ckpt.publishing.layout import Namespace, ServedTable, Version
from keras_kv_ckpt.publishing.server import IN_FLIGHT, PublishError, Server
from keras_kv_ckpt.publishing.wire import Word, block_rows, command

LEASE_SECONDS = 5.0

# `hashes` lists each hash of the model, with 'served' or the version that is still writing it.
_PRELUDE = """
local head, lease, hashes, root, me = KEYS[1], KEYS[2], KEYS[3], ARGV[1], ARGV[2]
local mine = redis.call('HGET', head, 'publisher') == me
local fenced = redis.error_reply('ERR another publisher took over while this one was stalled')
local function drop(unwanted)
  local entries = redis.call('HGETALL', hashes)
  for i = 1, #entries, 2 do
    if unwanted(entries[i], entries[i + 1]) then
      redis.call('UNLINK', root .. entries[i])
      redis.call('HDEL', hashes, entries[i])
    end
  end
end
"""

_CLAIM = """
if redis.call('EXISTS', lease) == 1 then return redis.call('PTTL', lease) end
drop(function(_, state) return state ~= 'served' end)
redis.call('SET', lease, me, 'PX', ARGV[3])
redis.call('HSET', head, 'publisher', me)
"""

_RENEW = """
if mine then redis.call('SET', lease, me, 'PX', ARGV[3]) end
"""

_KEEP_BLOCK = """
if not mine then
  redis.call('UNLINK', root .. ARGV[3])
  return fenced
end
redis.call('HSET', hashes, ARGV[3], me)
"""

_SWITCH = """
if not mine then return fenced end
local served = {}
for i = 4, #ARGV, 2 do
  if redis.call('HLEN', root .. ARGV[i]) ~= tonumber(ARGV[i + 1]) then return ARGV[i] end
  served[ARGV[i]] = true
end
redis.call('HSET', head, 'version', me, 'manifest', ARGV[3])
for name in pairs(served) do redis.call('HSET', hashes, name, 'served') end
drop(function(name) return not served[name] end)
"""

# 'version' moves last: in the base, it says that the changes are no longer needed.
_MERGE = """
if not mine then return fenced end
local base, changes = root .. ARGV[3], root .. ARGV[4]
local version = redis.call('HGET', changes, 'version')
if not version or redis.call('EXISTS', base) == 0 then return '0' end
local cursor, page = unpack(redis.call('HSCAN', changes, ARGV[5], 'COUNT', ARGV[6]))
local function call(name, key, words)
  for i = 1, #words, 4000 do redis.call(name, key, unpack(words, i, math.min(i + 3999, #words))) end
end
local moved, updated, removed = {}, {}, {}
for i = 1, #page, 2 do
  local field, value = page[i], page[i + 1]
  if field ~= 'version' then
    moved[#moved + 1] = field
    if value == '' then
      removed[#removed + 1] = field
    else
      updated[#updated + 1] = field
      updated[#updated + 1] = value
    end
  end
end
call('HDEL', changes, moved)
call('HDEL', base, removed)
call('HSET', base, updated)
if cursor == '0' then
  redis.call('UNLINK', changes)
  redis.call('HDEL', hashes, ARGV[4])
  redis.call('HSET', base, 'version', version)
end
return cursor
"""

_RELEASE = """
drop(function(_, state) return state == me end)
if mine then
  redis.call('UNLINK', lease)
  redis.call('HDEL', head, 'publisher')
end
"""


class Lease:
    """Holds a model for the length of a `with` block, in order to publish the version `version`.

    Entering removes what a dead publisher left unfinished, and leaving removes what this one did.
    """

    def __init__(self, server: Server, names: Namespace) -> None:
        self.server, self.names, self.version = server, names, secrets.token_hex(6)
        self._milliseconds = round(LEASE_SECONDS * 1000)
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="kv-publish-lease", daemon=True)

    def __enter__(self) -> Self:
        # A dead publisher's lease runs out. A live one's gets longer.
        before = None
        while (left := self._run(_CLAIM, self._milliseconds)) is not None:
            if left < 0 or (before is not None and left > before):
                raise PublishError(
                    f"Another publisher is writing the model {self.names.model!r} to {self.server.name}. "
                    "Try again when it has finished."
                )
            before = left
            time.sleep(LEASE_SECONDS / 50)
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewer.join()
        with suppress(PublishError):  # then the next publisher cleans up
            self._run(_RELEASE)

    def write(self, name: str, blocks: Iterable[bytes]) -> None:
        """Runs `blocks`, which are commands that fill the new hash `name`. Readers do not see it yet."""
        begin, keep, end = command("MULTI"), self._script(_KEEP_BLOCK, name), command("EXEC")

        def transactions() -> Iterator[bytes]:
            for block in blocks:
                yield from (begin, block, keep, end)

        for _ in self.server.stream(transactions(), in_flight=4 * IN_FLIGHT):
            pass

    def switch(self, version: Version, sizes: Mapping[str, int]) -> None:
        """In one step, serves `version` and drops all hashes but those in `sizes`, if these are whole."""
        expected: list[Word] = [word for entry in sizes.items() for word in entry]
        if (name := self._run(_SWITCH, msgspec.json.encode(version), *expected)) is not None:
            raise PublishError(
                f"{self.server.name} lost rows of {self.names.root}{name.decode()} while they were written, "
                "so nothing was published. Give it more memory, and `maxmemory-policy noeviction`."
            )

    def merge(self, table: ServedTable) -> None:
        """Moves a served table's changes into its base, within the server. Lookups are not affected."""
        cursor = None
        while table.changes is not None and cursor != b"0":
            count = -(-block_rows(table.dim) // 4)  # a row takes longer in a script
            cursor = self._run(_MERGE, table.base, table.changes, cursor or 0, count)

    def _renew(self) -> None:
        while not self._ended.wait(LEASE_SECONDS / 5):
            with suppress(PublishError):  # the publishing thread meets the same fault
                self._run(_RENEW, self._milliseconds)

    def _script(self, body: str, *arguments: Word) -> bytes:
        keys = self.names.head, self.names.lease, self.names.hashes
        return command("EVAL", _PRELUDE + body, len(keys), *keys, self.names.root, self.version, *arguments)

    def _run(self, body: str, *arguments: Word) -> Any:
        return self.server.call(self._script(body, *arguments))
