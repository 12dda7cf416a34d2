"""Write the pages of docs/reference that are made from the code: its docstrings, `--help` and the SQL's comments.

It stops, and names the gap, if an argument, a field or a flag has no description.
"""

import inspect
import re
import sys
import textwrap
from pathlib import Path

import click
import griffe

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs/reference"
NOTICE = "<!-- Made from the code by tools/reference.py. Change the docstring, and run `make reference`. -->"
PYTHON_PAGES = {
    "lake.md": ("Lakes and selections", "open Lake Selection mix"),
    "preparing.md": ("Ingesting, deriving and exporting", "ingest sync convert derive export"),
    "loading.md": (
        "Datasets and loaders",
        "Dataset Loader Buckets Bucket Captions Clips Column Tokens Zoom preprocess patchify unpatchify pad",
    ),
    "reports.md": ("Reports and errors", "PacklakeError"),
}
MADE_BY_OTHERS = {"Lake", "Selection", "PacklakeError"}
"""The public classes whose constructors users do not call."""
OPERATORS = {"__len__": "len({})", "__getitem__": "{}[index]", "__iter__": "iter({})", "__sub__": "{} - other"}
SECTION_TITLES = {"Columns": "It fills these columns:", "Batch": "A batch is a dict with these keys:"}
WIDTH = 120


def as_markdown(text):
    """Escape what Markdown would take for emphasis or HTML, outside code spans."""
    pieces = re.split(r"(`[^`]*`)", text)
    pieces[::2] = (re.sub(r"(?<![^\W_])_|_(?![^\W_])|\*", r"\\\g<0>", p).replace("<", "&lt;") for p in pieces[::2])
    return "".join(pieces)


def wrapped(text, first="", further=""):
    wrapper = textwrap.TextWrapper(WIDTH, first, further, break_long_words=False, break_on_hyphens=False)
    # A line that began like an item of a list would become one, so such a word stays with the one before it.
    text = re.sub(r" (?=([-+]|\d+\.) )", "\0", " ".join(text.split()))
    return wrapper.fill(text).replace("\0", " ")


def bullets(entries):
    return "\n".join(wrapped(f"`{name}`: {as_markdown(text)}", "- ", "  ") for name, text in entries.items())


def anchor(title):
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def parse(thing):
    """Return a docstring's paragraphs as Markdown, and its sections such as `Args:` as {title: {name: text}}."""
    if not thing.docstring:
        sys.exit(f"{thing.path} has no docstring.")
    paragraphs, sections = [], {}
    for block in re.split(r"\n\n+(?=\S)", thing.docstring.value):
        title, _, body = block.partition(":\n")
        if re.fullmatch(r"[A-Z]\w+", title) and title != "Example":
            entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
            sections[title] = dict(" ".join(entry.split()).split(": ", 1) for entry in entries)
        elif title == "Example":
            paragraphs.append(f"```python\n{textwrap.dedent(body)}\n```")
        elif block.startswith(("- ", "1. ")):
            paragraphs.append(as_markdown(block))
        else:
            paragraphs.append(wrapped(as_markdown(block)))
    return paragraphs, sections


def first_sentence(thing):
    return re.split(r"(?<=\.) (?=[A-Z`])", " ".join(parse(thing)[0][0].split()))[0]


class PythonReference:
    """The public names, and the classes of results that they lead to."""

    def __init__(self):
        self.package = griffe.load("packlake", search_paths=[ROOT], allow_inspection=False)
        self.page_of = {name: page for page, (_, names) in PYTHON_PAGES.items() for name in names.split()}
        if unplaced := set(map(str, self.package.exports)) ^ set(self.page_of):
            sys.exit(f"PYTHON_PAGES and packlake.__all__ differ in {sorted(unplaced)}.")
        self.public = {name: self.package[name].final_target for name in self.page_of}
        self.results = {}
        for _, function in self.functions():
            self.find_results(function.returns)
        self.page_of |= dict.fromkeys(self.results, "reports.md")

    def members(self, owner):
        """Return a class's public methods and properties: its base's first, each in the order of its file."""
        found = {name: member for cls in [*reversed(owner.mro()), owner] for name, member in cls.members.items()}
        found = {name: member for name, member in found.items() if not member.is_alias}
        return {
            name: member
            for name, member in found.items()
            if (member.is_function or "property" in member.labels)
            and (member.docstring if name in OPERATORS else not name.startswith("_"))
        }

    def functions(self):
        for name, thing in self.public.items():
            if thing.is_function:
                yield name, thing
            else:
                yield from ((f"{name}.{m.name}", m) for m in self.members(thing).values() if m.is_function)

    def classes_in(self, annotation):
        for name in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
            is_ours = isinstance(name, griffe.ExprName) and name.canonical_path.startswith("packlake.")
            if is_ours and (thing := self.package.modules_collection[name.canonical_path]).is_class:
                yield thing.final_target if thing.is_alias else thing

    def find_results(self, annotation):
        for cls in self.classes_in(annotation):
            if cls.name not in self.public | self.results:
                self.results[cls.name] = cls
                for field in self.fields(cls):
                    self.find_results(field.annotation)

    def fields(self, cls):
        return [field for name, field in cls.attributes.items() if not name.startswith("_")]

    def link(self, name):
        return f"[`{name}`]({self.page_of[name.partition('.')[0]]}#{anchor(name)})"

    def default_of(self, parameter):
        value = parameter.default
        if isinstance(value, griffe.ExprName):  # a constant of ours, which the reader could not look up
            value = self.package.modules_collection[value.canonical_path].value
        return str(value).replace("'", '"')

    def call(self, spelling, function, described):
        """Return the block with a function's signature, having checked that `described` has all its arguments."""
        parameters = [parameter for parameter in function.parameters if parameter.name not in ("self", "cls")]
        described = [name.lstrip("*") for name in described]
        if gaps := {parameter.name for parameter in parameters} ^ set(described):
            sys.exit(f"The docstring and the signature of {function.path} differ in {sorted(gaps)}.")
        words = []
        for parameter in parameters:
            if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in words:
                words.append("*")
            if parameter.kind is griffe.ParameterKind.var_keyword:
                words.append(f"**{parameter.name}")
            else:
                words.append(parameter.name + ("" if parameter.default is None else f"={self.default_of(parameter)}"))
        text = f"{spelling}({', '.join(words)})"
        if len(text) > 80:
            lines = textwrap.wrap(", ".join(word.replace(" ", "\0") for word in words), 74, break_long_words=False)
            text = "\n    ".join([f"{spelling}(", *lines]).replace("\0", " ") + "\n)"
        return f"```text\n{text}\n```"

    def entry(self, heading, spelling, thing):
        paragraphs, sections = parse(thing)
        arguments = sections.pop("Args", {})
        blocks = [heading]
        if thing.name in OPERATORS:
            blocks.append(f"```text\n{OPERATORS[thing.name].format(spelling.partition('.')[0])}\n```")
        elif thing.is_function:
            blocks.append(self.call(spelling, thing, arguments))
        elif thing.is_class and thing.name not in MADE_BY_OTHERS:
            blocks.append(self.call(spelling, thing["__init__"], arguments))
        blocks += [*paragraphs, bullets(arguments)]
        for title, entries in sections.items():
            if title == "Columns":
                blocks.append(f"See [its columns](sql.md#{anchor(columns_title(heading.strip('# ')))}).")
            else:
                blocks += [SECTION_TITLES.get(title, f"{title}:"), bullets(entries)]
        returned = [self.link(cls.name) for cls in self.classes_in(thing.returns)] if thing.is_function else []
        if thing.is_function and "DataFrame" in str(thing.returns):
            returned.append("a Polars data frame")
        return [*blocks, f"Returns {' or '.join(returned)}." if returned else ""]

    def public_name(self, name):
        thing = self.public[name]
        blocks = self.entry(f"## {name}", f"packlake.{name}", thing)
        for member in self.members(thing).values() if thing.is_class else ():
            owner = name if "classmethod" in member.labels else name.lower()
            title = f"{name}.{member.name}"
            blocks += self.entry(
                f"### `{title}`" if member.name in OPERATORS else f"### {title}", f"{owner}.{member.name}", member
            )
        return blocks

    def result(self, name):
        cls = self.results[name]
        blocks = [f"## {name}", *parse(cls)[0]]
        lines = []
        for field in self.fields(cls):
            parts = "".join(f" See {self.link(part.name)}." for part in self.classes_in(field.annotation))
            text = f"`{field.name}` (`{field.annotation}`): {' '.join(parse(field)[0])}{parts}"
            lines.append(wrapped(text, "- ", "  "))
        return [*blocks, "\n".join(lines)]

    def pages(self):
        index = [
            "# Python",
            "Every public name is `packlake.NAME`. What is not listed here is private, and may change.",
        ]
        pages = {}
        for page, (title, names) in PYTHON_PAGES.items():
            pages[page] = [f"# {title}", *(block for name in names.split() for block in self.public_name(name))]
            rows = [f"| {self.link(name)} | {first_sentence(self.public[name])} |" for name in names.split()]
            index += [f"## {title}", "\n".join(["| Name | What it is |", "|---|---|", *rows])]
        pages["reports.md"].insert(
            1, "Functions and methods return the classes after `PacklakeError`; you never make one."
        )
        pages["reports.md"] += [block for name in sorted(self.results) for block in self.result(name)]
        index.append(wrapped(f"Calls return these: {', '.join(map(self.link, sorted(self.results)))}."))
        return pages | {"python.md": index}

    def columns(self):
        blocks = []
        for name, thing in [("Lake", self.public["Lake"]), *sorted(self.functions(), key=lambda f: "." in f[0])]:
            if entries := parse(thing)[1].get("Columns"):
                blocks += [f"### {columns_title(name)}", "" if name == "Lake" else f"See {self.link(name)}."]
                blocks.append(bullets(entries))
        return blocks


def columns_title(name):
    return "Built-in columns" if name == "Lake" else f"Columns from {name.rpartition('.')[2]}"


def sql_page(python):
    """Return the page of columns, macros and ready-made queries."""
    blocks = [
        "# Columns, macros and queries",
        "SQL is DuckDB's, over the one table `samples`. [Selecting with SQL](../guides/curate/sql.md) shows its use.",
        "## Columns",
        "Besides these, a lake has your own columns: from sidecars, manifests, `annotate` and `derive`.",
        *python.columns(),
        "## Macros",
    ]
    (macros,) = (ROOT / "packlake").rglob("macros.sql")
    for call, name, text in re.findall(r"^-- ((\w+)\(.*\))\n((?:-- .*\n)+)", macros.read_text("utf-8"), re.MULTILINE):
        blocks += [f"### {name}", f"```text\n{call}\n```", wrapped(as_markdown(re.sub(r"(?m)^-- ", "", text)))]
    blocks += ["## Ready-made queries", "Wherever SQL is taken, `@NAME` stands for one of these."]
    for file in sorted((ROOT / "sql").glob("*.sql")):
        comment, query = re.fullmatch(r"((?:-- .*\n)+)((?s:.*))", file.read_text("utf-8")).groups()
        blocks += [f"### @{file.stem}", wrapped(as_markdown(re.sub(r"(?m)^-- ", "", comment))), f"```sql\n{query}```"]
    return blocks


def command_entry(command, parent):
    context = click.Context(command, parent, command.name)
    text, _, example = inspect.cleandoc(command.help).replace("\b\n", "").partition("Example:\n")
    flags = {}
    for option in command.params:
        if record := isinstance(option, click.Option) and option.get_help_record(context):
            if not re.match(r"[^\[]", option.help or ""):
                sys.exit(f"{option.opts[0]} of packlake {command.name} has no help.")
            flags[record[0]] = record[1] + " [may be repeated]" * option.multiple
    return [
        f"### {command.name}",
        f"```text\npacklake {command.name} {' '.join(command.collect_usage_pieces(context))}\n```",
        *(wrapped(as_markdown(paragraph)) for paragraph in text.split("\n\n")),
        bullets(flags),
        f"```sh\n{textwrap.dedent(example).strip()}\n```",
    ]


def commands_page():
    """Return the page of commands, in the groups that `packlake --help` prints."""
    from packlake._cli import main

    parent = click.Context(main, info_name="packlake")
    groups = re.findall(r"^(\S.*):\n((?:  .*\n?)+)", main.get_help(parent), re.MULTILINE)
    overview, entries = ["| To | Commands |", "|---|---|"], []
    for title, lines in groups:
        if names := [name for name in re.findall(r"^  (\w+) ", lines, re.MULTILINE) if name in main.commands]:
            overview.append(f"| {title} | {', '.join(f'[`{name}`](#{name})' for name in names)} |")
            entries += [
                f"## {title}",
                *(block for name in names for block in command_entry(main.commands[name], parent)),
            ]
    opening = (
        "Run them as `packlake COMMAND`, or `python -m packlake COMMAND`. `packlake COMMAND --help` prints its entry. "
        "[Conventions](conventions.md) has the exit status, the environment and what all commands share."
    )
    return ["# Commands", wrapped(opening), "\n".join(overview), *entries]


def pages():
    """Return the text of each page by its file's name."""
    python = PythonReference()
    blocks_of = python.pages() | {"sql.md": sql_page(python), "commands.md": commands_page()}
    return {name: "\n\n".join(filter(None, [*blocks, NOTICE])) + "\n" for name, blocks in blocks_of.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, "utf-8")
