"""What the package promises from outside: its names, its imports and its wheel."""

import ast
import dataclasses
import importlib.metadata
import inspect
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import helpers

import raytrainer as rt

ROOT = Path(__file__).parents[2]


def assigned(kind):
    """The attributes that a class's own methods give its instances."""
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    stores = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return {node.attr for node in stores if getattr(node.value, "id", None) == "self"}


def describe(name, value):
    """A line for each name, argument and default that a program can rely on."""
    yield name
    if inspect.isfunction(value) or dataclasses.is_dataclass(value):
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            if each.name.startswith("_"):
                continue
            where = "" if each.kind == each.KEYWORD_ONLY else f"{place}: "
            shown = re.sub(r"<function (\S+) at \w+>", r"\1", repr(each.default))
            yield f"{name}({where}{each.name}{'' if each.default is each.empty else '=' + shown})"
    if inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith("raytrainer")]
        fields = getattr(value, "__dataclass_fields__", ())
        for key in sorted({k for base in own for k in (*vars(base), *assigned(base))} - {*fields}):
            if not key.startswith("_"):
                yield from describe(f"{name}.{key}", getattr(value, key, None))


def public_surface():
    return [line for name in rt.__all__ for line in describe(name, getattr(rt, name))]


def test_the_public_api_is_frozen():
    """Lines may be added to `api.txt`. One that was released may never change or go."""
    assert public_surface() == (ROOT / "tests/api.txt").read_text().splitlines()


def read_module(path):
    """The names that it defines, those that it uses on other objects, and its imports of ours."""
    defined, used, imported = set(), set(), set()
    nodes = list(ast.walk(ast.parse(path.read_text())))
    own = {"self", "cls", *(node.name.lower() for node in nodes if isinstance(node, ast.ClassDef))}
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=owner), attr=name) if owner in own:
                defined.add(name)
            case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.ImportFrom(module=module, names=names):
                used.update(module.split("."), (each.name for each in names))
                imported.add(ROOT / f"{module.replace('.', '/')}.py")
    return defined, used, imported


def private_uses():
    """By folder: names with an underscore that are not surely the folder's own."""
    modules = {path: read_module(path) for path in ROOT.glob("raytrainer/**/*.py")}
    for path, (_, used, imported) in modules.items():
        near, far = set(), set()
        for other in (imported | {path}) & modules.keys():
            (near if other.parent == path.parent else far).update(modules[other][0])
        for name in used - (near - far):
            if name.startswith("_") and not name.endswith("__"):
                yield path.parent.name, name


def test_no_private_member_leaves_its_folder_and_other_libraries_ones_are_listed():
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


def test_every_package_that_is_imported_is_declared():
    imported = set()
    for path in ROOT.glob("raytrainer/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
                imported.add(name.partition(".")[0])
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {re.match(r"[\w-]+", need)[0].lower() for need in needs}
    owners = importlib.metadata.packages_distributions()
    outside = imported - sys.stdlib_module_names - {"raytrainer"}
    assert {n for n in outside if declared.isdisjoint(map(str.lower, owners[n]))} == set()


WITHOUT = """
    import sys

    sys.modules.update(dict.fromkeys(["ray", "mlflow", "torchmetrics", "plotext"]))
    import raytrainer as rt

    assert "torch" not in sys.modules
    import helpers

    result = rt.Trainer(workers=0, loggers=[]).fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    try:
        rt.Trainer(workers=2, loggers=[]).fit(helpers.learner(), helpers.loader())
    except rt.ConfigError as error:
        print(error)
"""


def test_one_process_trains_without_ray_or_mlflow(tmp_path):
    process = helpers.python(WITHOUT, cwd=tmp_path)
    assert process.communicate()[0].endswith("Install it, or use workers=0.\n")


def test_the_wheel_holds_the_whole_package(tmp_path):
    shutil.copytree(ROOT / "raytrainer", tmp_path / "raytrainer")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    packed = zipfile.ZipFile(*tmp_path.glob("dist/*.whl")).namelist()
    sources = [str(path.relative_to(ROOT)) for path in ROOT.glob("raytrainer/**/*.py")]
    assert {*sources, "raytrainer/py.typed"} <= set(packed)
