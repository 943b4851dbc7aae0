"""Tests the package as a whole: its public API, its names and its imports."""

import ast
import dataclasses
import functools
import importlib.metadata
import inspect
import re
import subprocess
import sys
import tomllib
from collections import defaultdict

import helpers

import raytrainer as rt

ROOT = helpers.ROOT
SOURCE_FILES = sorted(ROOT.glob("raytrainer/**/*.py"))


@functools.cache
def syntax_nodes(path):
    """Return every node of a source file's syntax tree."""
    return list(ast.walk(ast.parse(path.read_text())))


def assigned_attributes(cls):
    """Return the attributes that a class's own methods assign to its instances."""
    nodes = ast.walk(ast.parse(inspect.getsource(cls)))
    stores = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return {node.attr for node in stores if getattr(node.value, "id", None) == "self"}


def describe(name, value):
    """Yield a line for each name, argument and default that a program can rely on."""
    yield name
    if inspect.isfunction(value) or dataclasses.is_dataclass(value):
        for index, parameter in enumerate(inspect.signature(value).parameters.values()):
            if parameter.name.startswith("_"):
                continue
            position = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{index}: "
            shown = re.sub(r"<function (\S+) at \w+>", r"\1", repr(parameter.default))
            default = "" if parameter.default is parameter.empty else f"={shown}"
            yield f"{name}({position}{parameter.name}{default})"
    if inspect.isclass(value):
        bases = [base for base in value.__mro__ if base.__module__.startswith("raytrainer")]
        fields = getattr(value, "__dataclass_fields__", ())
        for key in sorted(
            {k for base in bases for k in (*vars(base), *assigned_attributes(base))} - {*fields}
        ):
            if not key.startswith("_"):
                yield from describe(f"{name}.{key}", getattr(value, key, None))


def public_surface():
    """Return the lines that tests/api.txt must hold."""
    return [line for name in rt.__all__ for line in describe(name, getattr(rt, name))]


def test_public_api_matches_api_txt():
    """Documented programs keep working.

    Lines may be added to tests/api.txt. A line may change or go only if users gain by it, and
    CHANGELOG.md gives the upgrade step.
    """
    assert public_surface() == (ROOT / "tests/api.txt").read_text().splitlines()


def read_module(path):
    """Return the names that a module defines, those it uses on other objects, and its imports."""
    defined, used, imported = set(), set(), set()
    nodes = syntax_nodes(path)
    self_names = {
        "self",
        "cls",
        *(node.name.lower() for node in nodes if isinstance(node, ast.ClassDef)),
    }
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=owner), attr=name) if owner in self_names:
                defined.add(name)
            case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.ImportFrom(module=module, names=names):
                used.update(module.split("."), (alias.name for alias in names))
                imported.add(ROOT / f"{module.replace('.', '/')}.py")
    return defined, used, imported


def private_uses():
    """Yield (folder, name) for each private name that a folder uses and may not own."""
    modules = {path: read_module(path) for path in SOURCE_FILES}
    for path, (_, used, imported) in modules.items():
        same_folder, other_folders = set(), set()
        for other in (imported | {path}) & modules.keys():
            (same_folder if other.parent == path.parent else other_folders).update(
                modules[other][0]
            )
        for name in used - (same_folder - other_folders):
            if name.startswith("_") and not name.endswith("__"):
                yield path.parent.name, name


def test_private_names_stay_in_their_folder_or_are_documented():
    page = (ROOT / "docs/architecture.md").read_text()
    rows = page.partition("## Private interfaces")[2].splitlines()
    named_tuples = {"_replace", "_asdict", "_fields"}  # Public, despite their names.
    unlisted = {
        (folder, name)
        for folder, name in private_uses()
        if name not in named_tuples
        and not any(f"{folder}/" in row and re.search(rf"\b{name}\b", row) for row in rows)
    }
    assert unlisted == set()


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in SOURCE_FILES:
        for node in syntax_nodes(path):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert {name: lines for name, lines in places.items() if len(lines) > 1} == {}


def declared_distributions():
    """Return the names of the dependencies in pyproject.toml, in lower case."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return {re.match(r"[\w-]+", requirement)[0].lower() for requirement in requirements}


OPTIONAL_PACKAGES = ("peft", "transformers", "wandb")  # Imported only for what needs them.


@functools.cache
def third_party_imports():
    """Map each third-party package that the source imports to the distributions that provide it."""
    modules = set()
    for path in SOURCE_FILES:
        for node in syntax_nodes(path):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules}
    providers = importlib.metadata.packages_distributions()
    return {
        package: {name.lower() for name in providers[package]}
        for package in packages - sys.stdlib_module_names - {"raytrainer", *OPTIONAL_PACKAGES}
    }


def test_every_imported_package_is_declared():
    declared = declared_distributions()
    assert [name for name, owners in third_party_imports().items() if not owners & declared] == []


def test_every_declared_dependency_is_imported():
    assert declared_distributions() - set().union(*third_party_imports().values()) == set()


def test_service_actors_do_not_import_torch():
    """These actors start with every call, and torch would cost each of them seconds."""
    program = "import sys, raytrainer.runtime.ray.service_actors; print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr
