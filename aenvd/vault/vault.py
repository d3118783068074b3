"""A process's access to the secrets. It reads and imports nothing until a secret or a rule is first used."""

import os
import ssl
import time
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import trio
from attrs import define, frozen
from cachetools import TTLCache

from aenvd._util.tasks import in_abandoned_thread, in_thread
from aenvd.config.schema import Config
from aenvd.config.secrets import secrets_key
from aenvd.errors import NotFound
from aenvd.snap.repo.backends.objects import ObjectStore
from aenvd.vault.secret_store import SecretStore
from aenvd.vm.net.header_rules import REFRESH_SECONDS, describe_reference

if TYPE_CHECKING:
    from aenvd.vault.keyring import Keyring

_MAX_VALUES, _MAX_CONTEXTS = 4096, 256
_CONTEXT_SECONDS = 86400  # far less than a certificate lasts


@frozen
class _Reading:
    began_at: float  # by the monotonic clock
    value: str | None  # None if the secret does not exist


class Vault:
    def __init__(self, config: Config, objects: ObjectStore) -> None:
        self._config, self._objects = config, objects
        self._keyring: Keyring | None = None
        self._opening, self._issuing = trio.Lock(), trio.Lock()
        # By team and reference.
        self._values: TTLCache[tuple[str, str], _Reading] = TTLCache(_MAX_VALUES, REFRESH_SECONDS)
        self._reading: WeakValueDictionary[tuple[str, str], trio.Lock] = WeakValueDictionary()
        self._contexts: TTLCache[str, ssl.SSLContext] = TTLCache(_MAX_CONTEXTS, _CONTEXT_SECONDS)

    def _open_keyring(self) -> "Keyring":
        from aenvd.vault.keyring import Keyring  # late, since its imports take 10 MiB

        return Keyring(self._objects, secrets_key(self._config, os.environ))

    async def keyring(self) -> "Keyring":
        async with self._opening:
            self._keyring = self._keyring or await in_abandoned_thread(self._open_keyring)
        return self._keyring

    async def secrets(self, team: str) -> SecretStore:
        return SecretStore(self._objects, await self.keyring(), team)

    async def recent_value(self, team: str, reference: str, not_before: float) -> str | None:
        """Like `SecretStore.value`, but up to REFRESH_SECONDS old, and read no earlier than `not_before`."""
        async with self._reading.setdefault(key := (team, reference), trio.Lock()):
            reading = self._values.get(key)
            if not reading or reading.began_at < not_before:
                began_at, store = time.monotonic(), await self.secrets(team)
                reading = _Reading(began_at, await in_abandoned_thread(store.value, reference))
                self._values[key] = reading
            return reading.value

    async def server_context(self, name: str) -> ssl.SSLContext:
        keyring = await self.keyring()
        if context := self._contexts.get(name):
            return context
        async with self._issuing:  # under a wildcard rule, a guest can ask for any number of names at once
            context = self._contexts.get(name) or await in_thread(keyring.server_context, name)
            return self._contexts.setdefault(name, context)


@define
class TeamCredentials:
    """The part of the vault that one team's sandboxes may use. It implements `header_rules.Credentials`."""

    _vault: Vault
    _team: str
    _not_before: float = 0

    def expire_values(self) -> None:
        self._not_before = time.monotonic()

    async def secret(self, reference: str) -> str:
        if (value := await self._vault.recent_value(self._team, reference, self._not_before)) is None:
            raise NotFound(f"{describe_reference(reference)} does not exist")
        return value

    async def seal_password(self, password: str) -> str:
        return (await self._vault.keyring()).seal(password, f"passwords/{self._team}")

    async def unseal_password(self, sealed: str) -> str:
        return (await self._vault.keyring()).unseal(sealed, f"passwords/{self._team}")

    async def server_context(self, name: str) -> ssl.SSLContext:
        return await self._vault.server_context(name)
