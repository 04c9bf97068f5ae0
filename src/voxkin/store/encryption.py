"""AES-256-GCM encryption of stored values.

A ciphertext is `MAGIC`, the key id (8 bytes), a random nonce (12 bytes), the encrypted value and its tag.
"""

import base64
import hmac
import os
import re
import secrets
from collections.abc import Sequence

from voxkin.errors import InputError, StoreError

KEY_VARIABLE = "VOXKIN_ENCRYPTION_KEY"
KEY_BYTES = 32
KEY_ID_BYTES = 8
NONCE_BYTES = 12
MAGIC = b"\x89VXKAES1"
HEADER_BYTES = len(MAGIC) + KEY_ID_BYTES
NO_KEY_ID = "none"  # the key id of a plaintext


class DamagedValueError(StoreError):
    """A ciphertext was modified, or was moved to another row."""


class Keyring:
    """The keys that this process holds. `primary_key_id` is that of the first one, or `NO_KEY_ID`."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._keys_by_id = {_compute_key_id(key): hmac.digest(key, b"encryption", "sha256") for key in keys}
        self.key_ids = list(self._keys_by_id)
        self.primary_key_id = self.key_ids[0] if keys else NO_KEY_ID

    def require_key(self, key_id: str) -> None:
        """Raise `StoreError` if the key `key_id` is missing."""
        if key_id == NO_KEY_ID or key_id in self._keys_by_id:
            return
        if not self._keys_by_id:
            raise StoreError(f"it is encrypted, and {KEY_VARIABLE} is not set. Set it to the key {key_id}.")
        raise StoreError(
            f"wrong encryption key: it needs the key {key_id}, and {KEY_VARIABLE} has "
            f"{', '.join(self.key_ids)}. Add the missing key, after a comma."
        )

    def encrypt_value(self, plaintext: bytes, key_id: str, associated_data: bytes) -> bytes:
        """Return the ciphertext, or `plaintext` itself for `NO_KEY_ID`."""
        if key_id == NO_KEY_ID:
            return plaintext
        # Imported here, so that a command with an unencrypted store does not load OpenSSL.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self.require_key(key_id)
        nonce = secrets.token_bytes(NONCE_BYTES)
        ciphertext = AESGCM(self._keys_by_id[key_id]).encrypt(nonce, plaintext, associated_data)
        return build_header(key_id) + nonce + ciphertext

    def decrypt_value(self, content: bytes, associated_data: bytes) -> bytes:
        """Invert `encrypt_value`. Raises `DamagedValueError` if authentication fails."""
        key_id = get_key_id(content)
        if key_id == NO_KEY_ID:
            return content
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self.require_key(key_id)
        nonce = content[HEADER_BYTES : HEADER_BYTES + NONCE_BYTES]
        ciphertext = memoryview(content)[HEADER_BYTES + NONCE_BYTES :]
        try:
            return AESGCM(self._keys_by_id[key_id]).decrypt(nonce, ciphertext, associated_data)
        except (InvalidTag, ValueError):
            raise DamagedValueError("an encrypted value is damaged. Run 'voxkin store check'.") from None


def generate_key() -> str:
    """Return a random key in the format of `VOXKIN_ENCRYPTION_KEY`."""
    return secrets.token_hex(KEY_BYTES)


def load_keyring() -> Keyring:
    """Parse `VOXKIN_ENCRYPTION_KEY`. An empty value is an error, because it is usually a lost secret."""
    value = os.environ.get(KEY_VARIABLE)
    if value is None:
        return Keyring([])
    return Keyring([_parse_key(text) for text in re.split(r"[,\s]+", value.strip(", \t\r\n"))])


def build_header(key_id: str) -> bytes:
    return MAGIC + bytes.fromhex(key_id)


def get_key_id(content: bytes) -> str:
    """Return the id of the key that encrypted `content`, or `NO_KEY_ID`."""
    return content[len(MAGIC) : HEADER_BYTES].hex() if content.startswith(MAGIC) else NO_KEY_ID


def _parse_key(text: str) -> bytes:
    if re.fullmatch(r"[0-9a-fA-F]{64}", text):
        return bytes.fromhex(text)
    if re.fullmatch(r"[A-Za-z0-9+/_-]{43}=", text):
        return base64.urlsafe_b64decode(text)
    raise InputError(
        f"{KEY_VARIABLE} is empty or malformed: a key is {KEY_BYTES} random bytes in hexadecimal or base64. "
        "Create one with 'voxkin store generate-key', or unset the variable."
    )


def _compute_key_id(key: bytes) -> str:
    return hmac.digest(key, b"key id", "sha256")[:KEY_ID_BYTES].hex()
