"""Secure aggregation's keys and masks: X25519, HKDF-SHA256, ChaCha20, and ChaCha20-Poly1305 for shares."""

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tierfed.errors import ProtocolError
from tierfed.privacy import shamir
from tierfed.util.arrays import Array

_NONCE = bytes(12)
"""Every key is used once."""


class KeyPair:
    """An X25519 key pair, made from a secret that Shamir's scheme can share."""

    def __init__(self, secret: int) -> None:
        self.secret = secret
        self._private = X25519PrivateKey.from_private_bytes(shamir.to_bytes(secret))
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, other: bytes) -> bytes:
        """Return the secret that this pair shares with the owner of another public key."""
        try:
            return self._private.exchange(X25519PublicKey.from_public_bytes(other))
        except ValueError as error:
            raise ProtocolError("a device's public key is unusable") from error

    def pair_mask(self, other: bytes, length: int) -> Array:
        """Return the pairwise mask with the owner of another public key. The two owners' masks add up to zero."""
        words = _stream(self.agree(other), b"pair" + b"".join(sorted((self.public, other))), length)
        return words if self.public < other else -words


def own_mask(seed: int, length: int) -> Array:
    """Return the self mask that a device expands from its seed."""
    return _stream(shamir.to_bytes(seed), b"own", length)


class Channel:
    """An encrypted channel for shares from one device to another, through the gateway."""

    def __init__(self, agreed: bytes, sender: bytes, receiver: bytes) -> None:
        self._agreed = agreed
        self._ends = sender + receiver

    def drawn_shares(self, band: int) -> list[int]:
        """Return two shares that both ends can work out, so that neither has to be sent."""
        drawn = _derive(self._agreed, b"draw" + self._ends + bytes([band]), 2 * 48)
        return [int.from_bytes(drawn[at : at + 48], "little") % shamir.PRIME for at in (0, 48)]

    def seal(self, shares: bytes) -> bytes:
        return self._cipher().encrypt(_NONCE, shares, None)

    def open(self, sealed: bytes) -> bytes:
        try:
            return self._cipher().decrypt(_NONCE, sealed, None)
        except InvalidTag as error:
            raise ProtocolError("another device's shares are damaged") from error

    def _cipher(self) -> ChaCha20Poly1305:
        return ChaCha20Poly1305(_derive(self._agreed, b"seal" + self._ends))


def _derive(secret: bytes, purpose: bytes, size: int = 32) -> bytes:
    return HKDF(SHA256(), size, None, b"tierfed 1 " + purpose).derive(secret)


def _stream(secret: bytes, purpose: bytes, length: int) -> Array:
    """Expand a secret into so many pseudorandom 32-bit words."""
    cipher = Cipher(algorithms.ChaCha20(_derive(secret, purpose), bytes(16)), None)
    return np.frombuffer(cipher.encryptor().update(bytes(4 * length)), "<u4")
