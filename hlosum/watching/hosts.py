"""Letting the processes of a distributed job agree, since a replay needs them all."""

from __future__ import annotations

import json
from itertools import count
from typing import Any

import jax

from hlosum.dialects import compat

_PATIENCE_MS = 120_000
_watches = count()


class Hosts:
    """They meet at calls that they all make, through JAX's coordination service."""

    def __init__(self, *, several: bool) -> None:
        self._several, self._meetings = several, 0
        self._name = f"hlosum/{next(_watches)}" if several else ""
        self.lost = False
        """Whether a meeting failed, which it then did for all."""

    def agree(self, call: int, own: Any, patience_ms: int = _PATIENCE_MS) -> list[Any] | None:
        """What each process says at this call, by rank. None if they did not all come."""
        if not self._several:
            return [own]
        if self.lost:
            return None
        client, rank = compat.coordinator(), jax.process_index()
        name, self._meetings = f"{self._name}/{self._meetings}", self._meetings + 1
        try:
            client.key_value_set(f"{name}/{rank:06}", json.dumps(own))
            client.wait_at_barrier(f"{name}/{call}", patience_ms)
            said = sorted(client.key_value_dir_get(f"{name}/"))
            if self._meetings > 1:  # all have read that by now
                client.key_value_delete(f"{self._name}/{self._meetings - 2}/{rank:06}")
        except jax.errors.JaxRuntimeError:
            self.lost = True
            return None
        return [json.loads(text) for _, text in said]
