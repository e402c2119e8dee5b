"""Texts of many kinds, for fitting and checking the token estimate. Each seed gives other texts of the same kinds."""

import base64
import gettext
import json
import random
import string
import sysconfig
import textwrap
import urllib.parse
import uuid
import zlib
from pathlib import Path
from pydoc_data.topics import topics

SIZE = 8_000
LETTERS = string.ascii_lowercase
ENGLISH = " ".join(" ".join(topics.values()).split())
WORDS = [word for word in ENGLISH.split() if word.isalpha() and word.isascii()]


def generated(seed):
    """Data, tables, logs and random strings, by name."""
    rng = random.Random(seed)
    number, pick = rng.randrange, rng.choice

    def word():
        return pick(WORDS)

    def some(alphabet, count):
        return "".join(rng.choices(alphabet, k=count))

    def prose(size=200):
        start = number(len(ENGLISH) - size)
        return ENGLISH[start : start + size]

    def row(cell, separator, count=12):
        return separator.join(str(cell()) for _ in range(count)) + "\n"

    def block(first, last):
        return [chr(code) for code in range(first, last + 1)]

    def record():
        return {"id": number(10**5), word(): word(), "ok": pick([True, None]), "tags": [word(), number(9)], "at": {}}

    lines = {
        "english": prose,
        "english in capitals": lambda: prose().upper(),
        "english with CRLF": lambda: prose(60) + "\r\n\r\n",
        "english without spaces": lambda: prose().replace(" ", ""),
        "english in ROT13": lambda: prose().translate(str.maketrans(LETTERS, LETTERS[13:] + LETTERS[:13])),
        "spaced letters": lambda: " ".join(prose()),
        "word list": lambda: word() + "\n",
        "identifiers": lambda: f"{word()}_{word()}.{word()}{word().title()} ",
        "paths": lambda: "/" + row(word, "/", 4),
        "base64": lambda: base64.b64encode(rng.randbytes(57)).decode() + "\n",
        "base32": lambda: base64.b32encode(rng.randbytes(50)).decode(),
        "base85": lambda: base64.b85encode(rng.randbytes(48)).decode(),
        "base64 of sparse data": lambda: base64.b64encode(rng.randbytes(6) + bytes(number(60))).decode(),
        "YAML": lambda: f"{'  ' * number(4)}- {word()}: {pick([word(), word().title(), number(99)])}\n",
        "SQL": lambda: f"CREATE {word().upper()} {word()}_{word()}({word()},{word()})\nAS '{word().upper()}';\n\n",
        "hex": lambda: rng.randbytes(32).hex(),
        "hex in capitals": lambda: rng.randbytes(32).hex().upper() + "\n",
        "hex dump": lambda: f"{number(2**20):08x}  {rng.randbytes(16).hex(' ')}\n",
        "escaped bytes": lambda: repr(rng.randbytes(40)),
        "escaped unicode": lambda: json.dumps(some(block(0x4E00, 0x9FA5), 12)),
        "binary read as text": lambda: rng.randbytes(80).decode("latin-1"),
        "UUIDs": lambda: f"{uuid.UUID(int=rng.getrandbits(128))}\n",
        "URLs": lambda: f"https://{word()}.example/{word()}?q={urllib.parse.quote(prose(30))}&id={number(10**6)}\n",
        "digits": lambda: some(string.digits, 99),
        "floats": lambda: row(lambda: rng.gauss(0, 0.05), ", "),
        "prices": lambda: row(lambda: f"{rng.random() * 100:.2f}", ","),
        "aligned numbers": lambda: row(lambda: f"{number(10 ** number(1, 5)):7}", ""),
        "markdown table": lambda: "| " + row(lambda: pick([word(), number(50)]), " | ", 6)[:-1] + " |\n",
        "padded table": lambda: row(lambda: word().ljust(30), "", 4),
        "wide padded table": lambda: row(lambda: word().ljust(70), "", 3),
        "tabbed table": lambda: row(word, "\t", 5),
        "indented with tabs": lambda: "\t" * number(6) + f"{word()}({word()});\n",
        "blank lines": lambda: word() + "\n" * number(1, 30),
        "box table": lambda: f"│ {word():20} │ {number(999):8} │\n├{'─' * 22}┼{'─' * 10}┤\n",
        "heavy box table": lambda: f"┃ {word():20} ┃\n┣{'━' * number(9, 40)}┫\n╚{'═' * number(9, 40)}╝\n",
        "tree": lambda: "│   " * number(4) + f"├── {word()}.py\n",
        "progress bars": lambda: f"{number(100)}%|{'█' * number(40):40}| {number(999)}/999\n",
        "rules": lambda: f" {word()} ".center(number(40, 100), pick("=-_*#")) + "\n",
        "short rules": lambda: pick("=-_*#.~+/") * number(4, 20) + pick(" \n"),
        "contents": lambda: prose(20).ljust(70, ".") + f"{number(300)}\n",
        "log": lambda: f"2026-03-{number(10, 29)}T{number(10, 24)}:{number(10, 60)}:07Z INFO [{word()}] {prose(40)}\n",
        "coloured log": lambda: f"\x1b[{number(30, 38)}m{word()}\x1b[0m ",
        "addresses": lambda: row(lambda: number(256), ".", 4),
        "compact JSON": lambda: json.dumps(record(), separators=(",", ":")),
        "indented JSON": lambda: textwrap.indent(json.dumps(record(), indent=4), " " * 4 * number(5)),
        "JSON in a string": lambda: json.dumps(json.dumps(record())),
        "HTML": lambda: f'<tr><td class="{word()}">{word()}</td><td><a href="#{number(99)}">{word()}</a></td></tr>',
        "LaTeX": lambda: rf"\frac{{{pick('xyz')}_{number(9)}^{{{pick('nk')}}}}}{{\sqrt{{{number(99)}}}}} + ",
        "chess": lambda: f"{number(60)}. {pick('NBRQ')}{pick('abcdefgh')}{number(1, 9)} {pick('abcdefgh')}{number(9)} ",
        "morse": lambda: some(".-", number(1, 5)) + " ",
        "maze": lambda: some("#. ", 40) + "\n",
        "DNA": lambda: some("ACGT", 60) + "\n",
        "DNA in small letters": lambda: some("acgt", 60) + "\n",
        "DNA in tens": lambda: row(lambda: some("acgt", 10), " ", 6),
        "protein": lambda: some("ACDEFGHIKLMNPQRSTVWY", 60) + "\n",
        "chat with emoji": lambda: f"{prose(30)} {some(block(0x1F600, 0x1F64F), 2)}\n",
    }
    for separator in (" ", ",", ", ", "\t", "\n", " | "):
        lines[f"digits between {separator!r}"] = lambda s=separator: row(lambda: number(10), s)
        lines[f"numbers between {separator!r}"] = lambda s=separator: row(lambda: number(10 ** number(1, 8)), s)
        lines[f"letters between {separator!r}"] = lambda s=separator: row(lambda: pick(string.ascii_letters), s)
    for character in "-=*#_.~+/─━═█AXx \t\n":
        lines[f"runs of {character!r}"] = lambda character=character: character * number(20, 200) + word()
        lines[f"long runs of {character!r}"] = lambda character=character: character * number(2000) + word()
    alphabets = {
        "small letters": LETTERS,
        "capitals": string.ascii_uppercase,
        "letters": string.ascii_letters,
        "letters and digits": LETTERS + string.digits,
        "punctuation": string.punctuation,
        "ASCII": string.printable,
        "control characters": block(0, 31),
        "faces": block(0x1F600, 0x1F64F),
        "emoji": block(0x1F300, 0x1F9FF),
        "mathematical symbols": block(0x2200, 0x22FF),
        "dingbats": block(0x2600, 0x27BF),
        "braille": block(0x2800, 0x28FF),
        "ideographs": block(0x4E00, 0x9FA5),
        "hangul": block(0xAC00, 0xD7A3),
        "arabic digits": block(0x660, 0x669),
        "devanagari digits": block(0x966, 0x96F),
        "box drawing": block(0x2500, 0x257F),
        "accents": block(0x300, 0x36F),
    }
    for name, alphabet in alphabets.items():
        lines[f"random {name}"] = lambda alphabet=alphabet: some(alphabet, 80)
        lines[f"words of random {name}"] = lambda alphabet=alphabet: some(alphabet, number(2, 9)) + " "
    return {name: _filled(line) for name, line in lines.items()}


def source_code(seed):
    """Modules of the standard library."""
    paths = sorted(path for path in Path(sysconfig.get_path("stdlib")).glob("*.py") if path.stat().st_size > 3 * SIZE)
    return {path.name: path.read_text()[SIZE : 2 * SIZE] for path in random.Random(seed).sample(paths, 12)}


def licences(seed):
    """Plain English, from the system's licence texts. Odd and even seeds share none."""
    paths = sorted(path for path in Path("/usr/share/common-licenses").iterdir() if not path.is_symlink())
    return {f"licence {path.name}": " ".join(path.read_text().split())[:SIZE] for path in paths[seed % 2 :: 2]}


def translations(seed):
    """Messages and place names from the system's gettext catalogs. Odd and even seeds share no message."""
    texts = {}
    for folder in sorted(Path("/usr/share/locale").glob("*/LC_MESSAGES")):
        for kind, pattern in (("messages", "[!i]*.mo"), ("names", "iso_3166-1.mo")):
            messages = {message for path in folder.glob(pattern) for message in _messages(path)}
            half = sorted(message for message in messages if zlib.crc32(message.encode()) % 2 == seed % 2)
            random.Random(seed).shuffle(half)
            if len(text := " ".join(half)[:SIZE]) > SIZE // 8:
                texts[f"{kind} in {folder.parent.name}"] = text
                if kind == "messages" and folder.parent.name in ("de", "el", "hy", "pl", "ru", "uk", "vi"):
                    texts[f"capitals in {folder.parent.name}"] = text.upper()
    return texts


def _messages(path):
    try:
        with path.open("rb") as file:
            return [text for key, text in gettext.GNUTranslations(file)._catalog.items() if key]
    except (ValueError, LookupError):  # a few catalogs have a broken header
        return []


def _filled(line):
    text = ""
    while len(text) < SIZE:
        text += line()
    return text
