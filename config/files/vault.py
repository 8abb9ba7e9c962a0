"""Secrets in files: encrypted under a key file, or given as a reference to a file or a variable.

This lets a config be copied or committed without its credentials. A key file that others can read is
refused, and no error raised here holds a secret.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rpki_supervisor.config.files.disk import FileContent, Files
from rpki_supervisor.model.text.printable import printable

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

REFERENCES = ("file", "env", "encrypted")


def reference_in(value: Any) -> tuple[str, str] | None:
    """The kind and the target of a well-formed reference."""
    if isinstance(value, Mapping) and len(value) == 1:
        ((kind, target),) = value.items()
        if kind in REFERENCES and isinstance(target, str) and target:
            return kind, target
    return None


def within(folder: Path, name: str) -> Path:
    """The path of a file that is named relative to `folder`.

    Links are not followed. Otherwise swapping a link would change the path, and so restart the source.
    """
    return folder / os.path.expanduser(name)


class Vault:
    """Opens and seals the secrets of one layer. Failures are `ValueError`s that hold no secret."""

    def __init__(self, folder: Path, key_file: Path | None, files: Files, env: Mapping[str, str]) -> None:
        self._folder = folder
        self._key_file = key_file
        self._files = files
        self._env = env

    def open(self, value: Mapping[str, Any]) -> str:
        match reference_in(value):
            case ("env", name):
                if not self._env.get(name):
                    raise ValueError(f"the variable {printable(name)} is not set")
                return self._env[name]
            case ("file", name):
                path = within(self._folder, name)
                try:
                    return self._read(path).data.decode("utf-8-sig").rstrip("\r\n")
                except UnicodeDecodeError:
                    raise ValueError(f"{path} is not UTF-8 text") from None
            case ("encrypted", token):
                return self._decrypt(token)
        raise ValueError('should be text, { file = "PATH" }, { env = "NAME" } or { encrypted = "..." }')

    def seal(self, text: str) -> dict[str, str]:
        """Encrypt `text`. A key that had to be made is put in `files`, for the caller to write."""
        from cryptography.fernet import Fernet

        if self._key_file and self._files.read(self._key_file).error and not os.path.lexists(self._key_file):
            self._files[self._key_file] = FileContent(Fernet.generate_key() + b"\n")
        return {"encrypted": self._cipher().encrypt(text.encode(errors="surrogateescape")).decode()}

    def _decrypt(self, token: str) -> str:
        from cryptography.fernet import InvalidToken

        try:
            return self._cipher().decrypt(token.encode()).decode(errors="surrogateescape")
        except InvalidToken:
            raise ValueError(f"is damaged, or was not encrypted with the key in {self._key_file}") from None

    def _cipher(self) -> "Fernet":
        from cryptography.fernet import Fernet

        if self._key_file is None:
            raise ValueError("an encrypted value can only be in a file")
        key = self._read(self._key_file)
        if os.name == "posix" and key.mode & 0o077:
            raise ValueError(f"others can open the key file; run chmod 600 {self._key_file}")
        try:
            return Fernet(key.data.strip())
        except ValueError:
            raise ValueError(f"{self._key_file} holds no key") from None

    def _read(self, path: Path) -> FileContent:
        content = self._files.read(path)
        if content.error:
            raise ValueError(f"cannot read {printable(str(path))}: {content.error}")
        return content
