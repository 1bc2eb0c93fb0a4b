"""Passwords, and their hashes as Mosquitto's password file has them."""

import hashlib
import secrets
from base64 import b64decode, b64encode

_ROUNDS = 101
"""The rounds of PBKDF2, as Mosquitto has them.

They are enough, since nobody chooses a password: each has 144 random bits.
"""


def new_password() -> str:
    return secrets.token_hex(18)


def hashed(password: str) -> str:
    salt = secrets.token_bytes(12)
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, _ROUNDS)
    return f"$7${_ROUNDS}${b64encode(salt).decode()}${b64encode(digest).decode()}"


def matches(password: bytes, stored: str) -> bool:
    *_, rounds, salt, digest = stored.split("$")
    found = hashlib.pbkdf2_hmac("sha512", password, b64decode(salt), int(rounds))
    return secrets.compare_digest(found, b64decode(digest))
