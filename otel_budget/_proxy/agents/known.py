"""The coding agents that need more than the usual variables, and how to tell that a command starts one."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

from otel_budget._proxy.agents import claude, codex, gemini, opencode
from otel_budget._proxy.launch import Launch

# By the name of the command. Each raises `CannotRelay`, or else changes the launch.
AGENTS: dict[str, Callable[[Launch], None]] = {
    "claude": claude.point,
    "codex": codex.point,
    "gemini": gemini.point,
    "opencode": opencode.point,
}
_PACKAGES = {"claude-code": "claude", "gemini-cli": "gemini", "opencode-ai": "opencode"}
_RUNNERS = "npx", "bunx", "pnpx"
_ONLY_PRINT = frozenset(("--help", "-h", "--version", "-V", "-v"))
_SUFFIX = re.compile(r"(\.(exe|cmd)|@[\w.^~-]+)$", re.I)


def agent_in(command: Sequence[str]) -> tuple[str | None, int]:
    """The agent that the command starts, if any, and how many of its words come before the program's arguments."""
    at = 0
    if _name(command[0]) in _RUNNERS:
        at = next((at for at, word in enumerate(command) if at and not word.startswith("-")), 0)
    name = _name(command[at])
    may_call = _ONLY_PRINT.isdisjoint(command[at + 1 : at + 2])
    return (name, at + 1) if name in AGENTS and may_call else (None, 1)


def _name(word: str) -> str:
    name = _SUFFIX.sub("", PurePath(word).name)
    return _PACKAGES.get(name, name)
