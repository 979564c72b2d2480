"""Keep the code that the shipped scripts share identical.

    python tools/copies.py                             report the definitions that differ
    python tools/copies.py --from offline/iql.py       copy that script's version of each to the others

A top-level definition is shared by the scripts of one folder that have its name. Those from the run-folder heading on
are shared by all folders. A user's own scripts are never read or changed.
"""

import argparse
import ast
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from _scripts.shipped import ROOT, SCRIPTS

OWN = {"Args", "Agent", "train"}
COMMON_HEADING = "# ---- Run folder ----"


@dataclass
class Definition:
    script: str
    lines: slice
    text: str
    common: bool


def defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return ast.unparse(target)
        case ast.AugAssign(target=target):
            return f"{ast.unparse(target)} (extended)"
    return None


def definitions(root: Path, script: str) -> dict[str, Definition]:
    """Each top-level definition, with its decorators and the comment lines right above it."""
    text = (root / script).read_text(encoding="utf-8")
    lines, found = text.splitlines(keepends=True), {}
    for node in ast.parse(text, script).body:
        if (name := defined_name(node)) and name not in OWN:
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
            while start and lines[start - 1].startswith("#"):
                start -= 1
            span = slice(start, node.end_lineno)
            found[name] = Definition(script, span, "".join(lines[span]), f"{COMMON_HEADING}\n" in lines[:start])
    return found


def groups(root: Path) -> list[tuple[str, list[Definition]]]:
    """Each name, with the copies that must agree."""
    parsed = [item for script in SCRIPTS for item in definitions(root, script).items()]
    common = {name for name, definition in parsed if definition.common}
    copies = defaultdict(list)
    for name, definition in parsed:
        copies[name, None if name in common else Path(definition.script).parent].append(definition)
    return [(name, group) for (name, _), group in copies.items()]


def differences(root: Path) -> list[str]:
    reports = []
    for name, group in groups(root):
        versions = defaultdict(list)
        for definition in group:
            versions[definition.text].append(definition.script)
        if len(versions) > 1:
            reports.append(f"{name} differs: " + " | ".join(map(", ".join, sorted(versions.values(), key=len))))
    return reports


def spread(root: Path, source: str) -> list[str]:
    """Give every script the source's version of each definition that they share."""
    edits = defaultdict(list)
    for name, group in groups(root):
        for original in (definition for definition in group if definition.script == source):
            for copy in group:
                if copy.text != original.text:
                    edits[copy.script].append((copy.lines, original.text, name))
    for script, changes in edits.items():
        lines = (root / script).read_text(encoding="utf-8").splitlines(keepends=True)
        for span, text, _ in sorted(changes, key=lambda change: -change[0].start):
            lines[span] = [text]
        part = (root / script).with_suffix(".part")
        part.write_text("".join(lines), encoding="utf-8")
        part.replace(root / script)
    return [f"{script}: updated {', '.join(name for *_, name in changes)}" for script, changes in edits.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--from", dest="source", type=Path, metavar="SCRIPT", help="the shipped script with the fix")
    source = parser.parse_args().source
    try:
        if source:
            names = {ROOT / script: script for script in SCRIPTS}
            if source.resolve() not in names:
                sys.exit(f"error: {source} is not a shipped script; they are listed in tools/_scripts/shipped.py")
            print("\n".join(spread(ROOT, names[source.resolve()])) or "nothing to copy")
        reports = differences(ROOT)
    except (OSError, SyntaxError) as error:
        sys.exit(f"error: {error}")
    if reports:
        sys.exit("\n".join([*reports, "Copy the right version to the rest with: python tools/copies.py --from SCRIPT"]))
    print(f"the copies in {len(SCRIPTS)} scripts agree")


if __name__ == "__main__":
    main()
