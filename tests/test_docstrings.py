"""Every public name has a docstring that mentions each of its options.

Like an editor, this reads the source and imports nothing, which also keeps it quick.
"""

import ast
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests" / "compatibility" / "pinned" / "python.txt"
# The pinned names that are reached through a value and not by an import, the longest first.
DEFINED_AT = {
    "podwall.context().budget.reserve()": "podwall.define.context.Reservation",
    "podwall.context().budget.": "podwall.define.context.Allowance.",
    "podwall.context().": "podwall.define.context.Context.",
    "podwall.Transcript.turns[]": "podwall.define.positions.Turn",
    "podwall.pipeline(...)": "podwall.pipeline",
}


@cache
def module(name):
    path = ROOT / "src" / Path(*name.split("."))
    files = [file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()]
    return ast.parse(files[0].read_text()) if files else None


def name_of(node):
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return getattr(node, "name", None)


@cache
def find(home, name):
    """The module and the definition of a name, following imports. Of overloads, the last."""
    if own := [node for node in module(home).body if name_of(node) == name]:
        match own[-1]:
            case ast.Assign(value=ast.Call(func=ast.Name(id=cls))):  # an instance, as `pipeline`
                return find(home, cls)
        return home, own[-1]
    for node in ast.walk(module(home)):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return find(node.module, name) if module(node.module) else None
    return None


def member_docstring(home, cls, name):
    """That of a method, or the string after a field. A class's own may describe a field too."""
    for node, after in reversed(list(zip(cls.body, [*cls.body[1:], None], strict=True))):
        if name_of(node) == name and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return ast.get_docstring(node)
        if name_of(node) == name and isinstance(after, ast.Expr):
            return after.value.value
    if mentions(ast.get_docstring(cls), name):
        return ast.get_docstring(cls)
    for base in cls.bases:
        found = find(home, ast.unparse(base).partition("[")[0])
        if found and (docstring := member_docstring(*found, name)):
            return docstring
    return None


def mentions(docstring, name):
    return bool(re.search(rf"`{name}`|^ +{name}: ", docstring or "", re.MULTILINE))


def is_documented(line):
    pinned = line.split()[0]
    for reached, defined in DEFINED_AT.items():
        pinned = pinned.replace(reached, defined)
    path, _, option = pinned.removesuffix(")").partition("(")
    home, *names = path.split(".")
    while len(names) > 1 and module(f"{home}.{names[0]}"):
        home += f".{names.pop(0)}"
    home, node = find(home, names[0])
    docstring = member_docstring(home, node, names[1]) if names[1:] else ast.get_docstring(node)
    if not docstring or not option:
        return bool(docstring)
    if option == "options" and names[0] in ("stage", "pipeline"):
        return True  # each of those has a line of its own
    is_class = isinstance(node, ast.ClassDef) and not names[1:]
    return mentions(docstring, option) or (is_class and bool(member_docstring(home, node, option)))


def test_every_public_name_and_option_is_in_a_docstring():
    lines = PINNED.read_text().splitlines()
    assert len(lines) > 500
    assert [line for line in lines if not is_documented(line)] == []


def test_pipeline_has_one_text_in_both_places_where_editors_look():
    home, cls = find("podwall", "pipeline")
    assert ast.get_docstring(cls).split() == member_docstring(home, cls, "__call__").split()
