"""Whether a user's head would still work above newer blocks, judged by names alone: nothing is run."""

import ast
import builtins
import symtable
from collections.abc import Iterator

from _scripts.blocks import Parts

ALWAYS_THERE = {*dir(builtins), "__file__", "__annotations__", "__conditional_annotations__"}


def scopes(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from scopes(child)


class Names:
    """The top-level names that a piece of a script binds and reads."""

    def __init__(self, source: bytes) -> None:
        text = source.decode("utf-8-sig")
        self.tree = ast.parse(text)
        tables = scopes(symtable.symtable(text, "script", "exec"))
        symbols = [symbol for table in tables for symbol in table.get_symbols() if symbol.is_global()]
        self.imported = {symbol.get_name() for symbol in symbols if symbol.is_imported()}
        self.bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned()} | self.imported
        self.read = {symbol.get_name() for symbol in symbols if symbol.is_referenced()} - ALWAYS_THERE

    def defined(self) -> set[str]:
        """Its functions, classes and constants."""
        names = set()
        for node in self.tree.body:
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    names.add(name)
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                    names.add(name)
        return names

    def fields(self) -> set[str]:
        """Of all its classes, since Args may inherit some."""
        statements = [each for node in self.tree.body if isinstance(node, ast.ClassDef) for each in node.body]
        return {ast.unparse(each.target) for each in statements if isinstance(each, ast.AnnAssign)}

    def flags_read(self) -> set[str]:
        """Every x in `args.x` and `self.args.x`."""
        attributes = [node for node in ast.walk(self.tree) if isinstance(node, ast.Attribute)]
        return {node.attr for node in attributes if ast.unparse(node.value) in ("args", "self.args")}


def listed(names: set[str]) -> str:
    return ", ".join(sorted(names))


def misfit(mine: Parts, shipped: Parts, shipped_name: str) -> str | None:
    """Why the head of `mine` cannot take the blocks of `shipped`."""
    head = Names(mine.head)
    old = Names(mine.tasks + mine.run_folder)
    new = Names(shipped.tasks + shipped.run_folder)

    if lacking := new.read - new.bound - head.bound:
        return f"its head lacks {listed(lacking)}, which the new blocks need; see the head of {shipped_name}"
    new_flags = (new.flags_read() - old.flags_read()) & Names(shipped.head).fields()
    if lacking := new_flags - head.fields():
        return f"its Args lacks {listed(lacking)}, which the new blocks need; see the Args of {shipped_name}"
    if gone := (head.read & old.bound) - head.bound - new.bound:
        return f"its head uses {listed(gone)}, which the new blocks no longer have; define or import that in the head"
    # The blocks run after the head, so their definition would silently take the place of the user's
    clashing = (head.defined() & (new.defined() | new.imported)) | (head.imported & new.defined())
    if replaced := clashing - old.bound:
        return f"the new blocks would replace its head's own {listed(replaced)}; rename that in the head"
    return None
