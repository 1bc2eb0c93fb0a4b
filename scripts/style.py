"""Checks the rules of CONTRIBUTING.md that ruff has no rule for: `python scripts/style.py [PATH...]`."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ("sdk", "export", "broker", "devices")
OTHERS = ("benchmarks", "examples", "scripts", "tests")


def is_boolean(node: ast.expr) -> bool:
    """Say whether an expression is plainly a truth value. A name that holds one cannot be told from here."""
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in ("bool", "any", "all", "isinstance")
    return isinstance(node, ast.Compare) or (isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not))


def faults(tree: ast.Module, is_source: bool) -> Iterator[tuple[int, str]]:
    """Yield each line that breaks a rule, with the rule."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Tuple()], value=ast.Tuple()):
                yield node.lineno, "one assignment to a line"
            case ast.Name(id="one", ctx=ast.Store()) | ast.arg(arg="one"):
                yield node.lineno, "name the variable for what it is, and not `one`"
            case ast.BinOp(op=ast.Mult() | ast.Add() | ast.Sub()) if is_source:
                if is_boolean(node.left) or is_boolean(node.right):
                    yield node.lineno, "write an `if`, and no arithmetic on a boolean"
            case ast.ClassDef() if is_source and not ast.get_docstring(node):
                yield node.lineno, f"say in a docstring what {node.name} is"


def main() -> None:
    places = [Path(name).resolve() for name in sys.argv[1:]] or [ROOT / name for name in (*SOURCE, *OTHERS)]
    found = 0
    for file in sorted(file for place in places for file in ([place] if place.is_file() else place.rglob("*.py"))):
        name = file.relative_to(ROOT.resolve())
        if name.parts[:2] == ("tests", "formats") and len(name.parts) > 3:
            continue  # Stored files never change.
        for line, rule in sorted(faults(ast.parse(file.read_text("utf-8")), name.parts[0] in SOURCE)):
            print(f"{name}:{line}: {rule}")
            found += 1
    sys.exit(1 if found else 0)


if __name__ == "__main__":
    main()
