"""The secret behind prompt hashes. It stays out of the trace files, so that their reader cannot test a guess."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import tempfile
from pathlib import Path

from otel_budget._util.faults import log_once

_KEY_BYTES = 32


def load_key() -> bytes:
    """Return the key that this user's processes share, or one for this process alone if it cannot be stored."""
    import platformdirs  # here, to keep it out of every start-up

    try:
        path = platformdirs.user_state_path("otel-budget", appauthor=False) / "prompt-hash-key"
        if not path.exists():
            _create(path)
        if len(key := path.read_bytes()) >= _KEY_BYTES:
            return key
        reason = f"{path} has fewer than {_KEY_BYTES} bytes"
    except (OSError, RuntimeError) as error:  # the second is for a user with no home folder
        reason = str(error)
    message = "The report will not compare this process's prompts with others', since they cannot share a key: %s"
    log_once("hash key", message, reason, level=logging.INFO)
    return secrets.token_bytes(_KEY_BYTES)


def _create(path: Path) -> None:
    """Of several processes that start together one wins, and none sees half a key. Only the user can read it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(secrets.token_bytes(_KEY_BYTES))
        draft.flush()
        os.link(draft.name, path)
