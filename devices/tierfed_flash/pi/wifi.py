"""A Wi-Fi network for a card, as a NetworkManager connection. Both Bookworm and Trixie read those."""

import hashlib
import re

from tierfed.errors import UsageError


def connection(name: str, password: str | None) -> bytes:
    """Write a NetworkManager connection file.

    The name is written as numbers and the password as its WPA key, so neither needs escaping.
    """
    ssid = name.encode(errors="surrogateescape")
    if len(ssid) > 32:
        raise UsageError(f"the Wi-Fi name takes {len(ssid)} bytes, and may take 32")
    sections = [
        "[connection]\nid=tierfed\ntype=wifi\nautoconnect-retries=0\n",
        f"[wifi]\nmode=infrastructure\nssid={''.join(f'{byte};' for byte in ssid)}\n",
        f"[wifi-security]\nkey-mgmt=wpa-psk\npsk={_key(ssid, password)}\n" if password else "",
        "[ipv4]\nmethod=auto\n[ipv6]\nmethod=auto\n",
    ]
    return "".join(sections).encode()


def country(given: str | None, cmdline: str) -> str:
    """Choose the Wi-Fi country's code: the one that is given, or else the card's.

    A Pi's radio stays off until it has one. Imager writes it to `cmdline.txt`.
    """
    imagers = re.search(r"cfg80211\.ieee80211_regdom=(\S*)", cmdline)
    code = given or (imagers[1] if imagers else "")
    if not re.fullmatch("[A-Za-z]{2}", code):
        raise UsageError("Wi-Fi needs the two letters of the country where the Pi is used, such as --wifi-country DE")
    return "GB" if code.upper() == "UK" else code.upper()


def _key(ssid: bytes, password: str) -> str:
    """Derive the WPA key from a password, unless that is a key already."""
    if re.fullmatch("[0-9A-Fa-f]{64}", password):
        return password
    phrase = password.encode(errors="surrogateescape")
    if not 8 <= len(phrase) <= 63:
        raise UsageError("a Wi-Fi password has 8 to 63 characters")
    return hashlib.pbkdf2_hmac("sha1", phrase, ssid, 4096, 32).hex()
