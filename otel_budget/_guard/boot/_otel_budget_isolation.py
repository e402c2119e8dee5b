"""Spots commands that start Python with -I, -E or -S, which keep it from loading the guard.

It loads with `_otel_budget_boot`, under the same rules.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

_SHELLS = ("sh", "bash", "dash", "zsh")
_LAUNCHERS = (
    *("env", "timeout", "nice", "nohup", "time", "sudo", "stdbuf", "setsid", "xargs"),
    *("uv", "uvx", "poetry", "pdm", "hatch", "pipenv", "pixi", "conda", "mamba", "micromamba"),
)
_MOST_WORDS, _LONGEST_WORD = 64, 4096  # the rest is data


def own_flag(command: "Sequence[str]") -> "str | None":
    """Return the flag, if the command itself starts a Python with -I, -E or -S."""
    return _flag(_interpreted(command, None, "") or command)


def any_flag(command: "Sequence[str]", path: "str | None", folder: str = "") -> "str | None":
    """Like `own_flag`, but also behind `timeout`, `uv run` or `sh -c`. That is a guess, as the words may be data."""
    words = _interpreted(command, path, folder)
    if os.path.basename(command[0]) in _SHELLS + _LAUNCHERS or _is_python(command[0]):
        start = [word[:_LONGEST_WORD] for word in command[:_MOST_WORDS]]
        words += list(_shell_words(start))[: 4 * _MOST_WORDS]
    return next(filter(None, (_flag(words[at:]) for at, word in enumerate(words) if _is_python(word))), None)


def _interpreted(command: "Sequence[str]", path: "str | None", folder: str) -> "list[str]":
    """The words of a script's first line. Tools that pipx installs have a flag there.

    It keeps clear of `open` and `shutil.which`, which the tests that start the command may have mocked.
    """
    places = [folder] if os.path.dirname(command[0]) else os.get_exec_path(None if path is None else {"PATH": path})
    for name in (os.path.join(place, command[0]) for place in places):
        if os.access(name, os.X_OK | os.R_OK) and not os.path.isdir(name):
            program = os.open(name, os.O_RDONLY)
            try:
                first = os.read(program, 512).partition(b"\n")[0]
            finally:
                os.close(program)
            return os.fsdecode(first[2:]).split() if first.startswith(b"#!") else []
    return []


def _shell_words(command: "Sequence[str]") -> "Iterator[str]":
    import shlex

    in_shell = False
    for word in command:
        try:
            yield from shlex.split(word.replace(";", " ; ")) if in_shell and "py" in word.lower() else [word]
        except ValueError:  # quotes that only a shell understands
            yield from word.split()
        in_shell = in_shell or os.path.basename(word) in _SHELLS


def _is_python(word: str) -> bool:
    import re

    return re.fullmatch(r"(?i)(python|pypy)[\d.]*[wt]?(\.exe)?", os.path.basename(word)) is not None


def _flag(words: "Sequence[str]") -> "str | None":
    import re

    if os.path.basename(words[0]) == "env":
        words = words[2:] if list(words[1:2]) == ["-S"] else words[1:]
    if not words or not _is_python(words[0]):
        return None
    options = iter(words[1:])
    for option in options:
        flags = re.match(r"-([^WXcm]*)([WXcm]?)(.*)", option)
        if flags is None or option == "-" or option.startswith("--"):
            break
        found = re.search("[IES]", flags[1])
        if found:
            return "-" + found[0]
        if flags[2] in ("c", "m"):
            break
        if flags[2] and not flags[3]:
            next(options, None)
    return None
