"""Keep the two blocks below each script's head the same, and bring your own copy's up to date.

    python tools/copies.py                          report the blocks that differ
    python tools/copies.py --from offline/iql.py    copy that script's blocks to the other shipped scripts
    python tools/copies.py --update my_idea.py      give your copy the blocks of the shipped scripts

The tasks-and-data block is shared by the scripts of one folder, and the run-folder block by all. No head is changed.
"""

import argparse
import ast
import difflib
import itertools
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from _scripts import blocks, fit
from _scripts.blocks import Parts, ShapeError
from _scripts.shipped import ROOT, SCRIPTS

DIFF_LINES = 12
MOVE_THE_IDEA = (
    "A copy from the first release goes on working as it is; to move its idea over, "
    "make the same edits in the head of a fresh copy of its parent."
)


def folder_of(script: str) -> str:
    return Path(script).parent.name


def read_shipped(root: Path) -> tuple[dict[str, Parts], list[str]]:
    """The scripts that have the shape, and what is wrong with each of the others."""
    scripts, faults = {}, []
    for script in SCRIPTS:
        try:
            scripts[script] = blocks.split((root / script).read_bytes())
        except ShapeError as error:
            faults.append(f"{script}: {error}")
    return scripts, faults


def short_diff(usual: bytes, odd: bytes) -> str:
    # Not splitlines, which would hide a difference in the line endings
    sides = [block.decode(errors="replace").replace("\r", "\\r").split("\n") for block in (usual, odd)]
    lines = list(difflib.unified_diff(sides[0], sides[1], n=1, lineterm=""))[2:]
    if len(lines) > DIFF_LINES:
        lines[DIFF_LINES:] = [f"... and {len(lines) - DIFF_LINES} more lines"]
    return "\n".join(f"    {line}" for line in lines)


def compare(title: str, copies: dict[str, bytes]) -> list[str]:
    """A report for each version of a block but the commonest."""
    versions = defaultdict(list)
    for script, block in copies.items():
        versions[block].append(script)
    ranked = sorted(versions, key=lambda block: -len(versions[block]))
    reports = []
    for odd in ranked[1:]:
        usual = ranked[0]
        heading = f"the {title} block of {', '.join(versions[odd])} differs from that of {versions[usual][0]}"
        reports.append(f"{heading}:\n{short_diff(usual, odd)}")
    return reports


def differences(root: Path) -> list[str]:
    scripts, reports = read_shipped(root)
    for script, parts in scripts.items():
        try:
            if blocks.named_family(parts) != folder_of(script):
                reports.append(f'{script}: its FAMILY must be "{folder_of(script)}"')
        except ShapeError as error:
            reports.append(f"{script}: {error}")
    for family in blocks.FAMILIES:
        relatives = {script: parts.tasks for script, parts in scripts.items() if folder_of(script) == family}
        reports += compare("tasks-and-data", relatives)
    return reports + compare("run-folder", {script: parts.run_folder for script, parts in scripts.items()})


def replace(path: Path, content: bytes) -> None:
    """Atomically, and keeping the file's mode. A link stays a link."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        part = Path(scratch, path.name)
        part.write_bytes(content)
        shutil.copymode(path, part)
        part.replace(path)


def spread(root: Path, source: str) -> list[str]:
    """Give the source's first block to the scripts of its folder, and its second to all."""
    content = (root / source).read_bytes()
    ast.parse(content, source)
    original = blocks.split(content)
    changes = []
    for script, parts in read_shipped(root)[0].items():
        tasks = original.tasks if folder_of(script) == folder_of(source) else parts.tasks
        updated = Parts(parts.head, tasks, original.run_folder)
        if updated != parts:
            replace(root / script, b"".join(updated))
            changes.append(f"{script}: updated")
    return changes


def shipped_blocks(root: Path, family: str) -> tuple[str, Parts]:
    """A script of the family, whose relatives all have its blocks."""
    names = [script for script in SCRIPTS if folder_of(script) == family]
    scripts, _ = read_shipped(root)
    versions = {(scripts[name].tasks, scripts[name].run_folder) for name in names if name in scripts}
    if len(versions) != 1 or not scripts.keys() >= set(names):
        raise ValueError(f"the shipped {family} scripts do not agree; python tools/copies.py shows where")
    return names[0], scripts[names[0]]


def keep_earlier(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.before-update-{number}") for number in itertools.count(1))
    earlier = next(name for name in names if not name.exists())
    shutil.copy2(path, earlier)
    return earlier


def update(root: Path, path: Path) -> str:
    """Give a user's copy the shipped blocks of its family."""
    content = path.read_bytes()
    ast.parse(content, path.name)
    mine = blocks.split(content)
    family = blocks.named_family(mine)
    name, shipped = shipped_blocks(root, family)

    # The blocks take the copy's own line endings, so that the file does not end up with a mixture
    divider = mine.tasks.splitlines(keepends=True)[0]
    ending = divider[len(divider.rstrip(b"\r\n")) :]
    lines = (shipped.tasks + shipped.run_folder).splitlines()
    updated = mine.head + b"".join(line + ending for line in lines)
    if updated == content:
        return f"{path}: already up to date"
    if cause := fit.misfit(mine, shipped, name):
        raise ValueError(cause)
    earlier = keep_earlier(path)
    replace(path, updated)
    return f"{path}: updated from the {family} scripts; the earlier file, with any edits to its blocks, is {earlier}"


def update_all(paths: list[Path]) -> None:
    refusals = []
    for path in paths:
        try:
            print(update(ROOT, path.expanduser()))
        except ShapeError as error:
            refusals.append(f"error: {path} is left as it was: {error}. {MOVE_THE_IDEA}")
        except (OSError, SyntaxError, ValueError) as error:
            refusals.append(f"error: {path} is left as it was: {error}")
    if refusals:
        sys.exit("\n".join(refusals))


def spread_from(source: Path) -> None:
    names = {(ROOT / script).resolve(): script for script in SCRIPTS}
    if source.resolve() not in names:
        sys.exit(f"error: {source} is not a shipped script; they are listed in tools/_scripts/shipped.py")
    try:
        print("\n".join(spread(ROOT, names[source.resolve()])) or "nothing to copy")
    except (SyntaxError, ShapeError) as error:
        sys.exit(f"error: cannot copy from {source}: {error}")


def report() -> None:
    if reports := differences(ROOT):
        sys.exit("\n".join([*reports, "Copy the right version to the rest with: python tools/copies.py --from SCRIPT"]))
    print(f"the copies in {len(SCRIPTS)} scripts agree")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--from", dest="source", type=Path, metavar="SCRIPT", help="the shipped script with the fix")
    add("--update", nargs="+", type=Path, metavar="MY.py", help="your own copies; each earlier file is kept beside it")
    options = parser.parse_args()
    if options.update:
        return update_all(options.update)
    try:
        if options.source:
            spread_from(options.source)
        report()
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
