"""A site's key for the secure sum. Its file also records which rounds it has masked."""

import base64
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from skghofl._base.caller import by_caller
from skghofl._base.errors import InputError
from skghofl._base.types import PathLike, State
from skghofl._io.atomic import locked
from skghofl._io.container import check_version, read_file, write_file

_VERSION = 1
_PREFIX = "x25519:"


def create_key(path: PathLike) -> str:
    """Write a new private key for the secure sum.

    On Linux and macOS only its owner can read it. On Windows it has the rights of its folder.

    Parameters
    ----------
    path : str or path-like
        Where to write it. An existing file is never overwritten.

    Returns
    -------
    str
        The public key, for the study's roster. Check out of band that the roster has it.

    See Also
    --------
    Study : Its ``sites`` hold the public keys.
    Study.mask : Mask an upload with the private key.
    """
    with locked(path):
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and a key is never overwritten. Give another name.")
        key = Key(X25519PrivateKey.generate(), {})
        key.save(path)
    return key.public


def parse_public_key(text: str) -> X25519PublicKey:
    try:
        if not text.startswith(_PREFIX):
            raise ValueError
        raw = base64.b64decode(text.removeprefix(_PREFIX), validate=True)
        return X25519PublicKey.from_public_bytes(raw)
    except ValueError:
        tool = by_caller(python="create_key", command="`skghofl keygen`")
        raise InputError(f"{text[:60]!r} is no public key. Give the line from {tool}.") from None


def fingerprint(public_key: str) -> str:
    """128 bits, in groups that can be read out over the telephone."""
    digest = hashlib.sha256(parse_public_key(public_key).public_bytes_raw()).digest()
    return digest[:16].hex(" ", 2)


@dataclass(frozen=True)
class Key:
    private: X25519PrivateKey
    masked: dict[str, str]  # the hash of the data, by the round whose masks it went under

    @property
    def public(self) -> str:
        return _PREFIX + base64.b64encode(self.private.public_key().public_bytes_raw()).decode()

    @classmethod
    def load(cls, path: PathLike) -> "Key":
        key = read_file(path, {"key": cls._from_state})
        if os.name == "posix" and os.stat(path).st_mode & 0o077:
            raise InputError(f"Other users can open the private key {path}. Run: chmod 600 {path}")
        return key

    @classmethod
    def _from_state(cls, state: State) -> "Key":
        check_version(state["version"], _VERSION)
        private = X25519PrivateKey.from_private_bytes(bytes.fromhex(state["private"]))
        return cls(private, dict(state["masked"]))

    def save(self, path: PathLike) -> None:
        private = self.private.private_bytes_raw().hex()
        state = {"version": _VERSION, "private": private, "masked": self.masked}
        write_file(path, "key", state, private=True)


@dataclass(frozen=True)
class Spending:
    """Entries for a key's file, none of which may ever get another value."""

    path: PathLike
    entries: Mapping[str, str]
    refusal: InputError

    def pay(self) -> None:
        """The caller holds the file's lock."""
        key = Key.load(self.path)
        if any(key.masked.get(name, value) != value for name, value in self.entries.items()):
            raise self.refusal
        if not self.entries.keys() <= key.masked.keys():
            Key(key.private, {**key.masked, **self.entries}).save(self.path)
