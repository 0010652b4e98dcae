"""Publishes tables to Redis, and looks rows up there. `docs/redis.md` describes the protocol."""
