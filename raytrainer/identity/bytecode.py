"""Read a function's bytecode: its digests, and the names that its result may depend on.

Bytecode is used because a worker on another machine, or Python's prompt, has no source.
It has neither comments nor docstrings.
"""

from __future__ import annotations

import dis
import hashlib
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

_FILLERS = {"NOP", "EXTENDED_ARG", "RESUME", "PRECALL", "PUSH_NULL", "COPY_FREE_VARS", "NOT_TAKEN"}
# The compiler chooses among these by where a name was bound.
_SYNONYMS = {"LOAD_DEREF": "LOAD_GLOBAL", "LOAD_NAME": "LOAD_GLOBAL", "LOAD_METHOD": "LOAD_ATTR"}
_MUTATOR = re.compile(
    r"append(?:left)?|extend|insert|pop(?:left)?|setdefault|update|[a-z]\w*[a-z]_"
)
_REPORT = re.compile(
    r"print|(?:log|save|add)_[a-z]+|log|save(?:fig)?|dump|debug|info|warn(?:ing)?|write|stop"
)
_NAMED = ("LOAD_GLOBAL", "LOAD_ATTR")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_STATEMENT_ENDS = ("STORE_", "DELETE_", "RETURN_", "YIELD_", "JUMP_FORWARD", "JUMP_BACKWARD")


@dataclass
class BytecodeInfo:
    """What one function's bytecode shows, including the functions nested in it.

    Attributes:
        digests: One of the instructions, under this interpreter's tag. For other Python versions,
            a weaker one of the names and constants.
        variables: The globals and closure variables that it reads.
        words: The attribute names and string constants that it reads.
        imports: The modules that it imports, with a leading dot for each level.
        used_whole: The variables and attributes that it unpacks, iterates or indexes freely.
        indexed: Those that it takes single items of.
        modified_variables: Those that it changes. They are state, not settings.
        modified_members: Likewise the attributes and keys, of `self` or of such a variable.
    """

    digests: dict[str, str]
    variables: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    used_whole: set[str] = field(default_factory=set)
    indexed: set[str] = field(default_factory=set)
    modified_variables: set[str] = field(default_factory=set)
    modified_members: set[str] = field(default_factory=set)


def read(code: CodeType) -> BytecodeInfo:
    """Return what the code shows. Reads in statements that only report or raise are left out."""
    portable = {*code.co_freevars, *_portable_words(code)}
    found = BytecodeInfo(
        {sys.implementation.cache_tag: _hash(_normalised(code)), "words": _hash(sorted(portable))}
    )
    _collect(code, set(code.co_freevars), found)
    return found


def _hash(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]


def _operation(instruction: dis.Instruction) -> str:
    return _SYNONYMS.get(instruction.opname, instruction.opname)


def _constant(code: CodeType, instruction: dis.Instruction) -> Any:
    return code.co_consts[instruction.arg or 0] if instruction.opcode in dis.hasconst else None


def _target(instructions: Sequence[dis.Instruction], jump: dis.Instruction) -> int:
    return sum(each.offset < jump.argval for each in instructions)


def _normalised(code: CodeType) -> list[Any]:
    instructions = _instructions(code)
    found: list[Any] = [code.co_argcount, code.co_kwonlyargcount]
    for each in instructions:
        argument = each.argval
        if each.opcode in _JUMPS:
            argument = _target(instructions, each)
        elif each.opcode in dis.haslocal:
            argument = each.arg  # So a local variable may be renamed.
        elif isinstance(constant := _constant(code, each), CodeType):
            argument = _normalised(constant)
        elif each.opcode in dis.hasconst:
            argument = sorted(map(ascii, constant)) if type(constant) is frozenset else constant
        found.append((_operation(each), argument))
    return found


def _portable_words(code: CodeType) -> Iterator[str]:
    for each in _instructions(code):
        constant = each.argval if each.opname == "LOAD_SMALL_INT" else _constant(code, each)
        if isinstance(constant, CodeType):
            yield from _portable_words(constant)
        elif each.opcode in dis.hasname:
            yield each.argval
        elif each.opname == "BINARY_OP" and each.argrepr != "[]":
            yield each.argrepr
        else:
            items = constant if isinstance(constant, tuple | frozenset) else (constant,)
            yield from (ascii(item) for item in items if type(item) in (int, float, str))


def _collect(code: CodeType, free: set[str], found: BytecodeInfo) -> None:
    instructions = _instructions(code)
    idle = _without_effect(instructions, free)
    for index, each in enumerate(instructions):
        operation, constant = _operation(each), _constant(code, each)
        if code.co_name != "__init__":
            _note_change(code, instructions, index, free, found)
        if index in idle:
            continue
        if operation in _NAMED and _uses_whole(instructions[index + 1 : index + 3]):
            found.used_whole.add(each.argval)
        if _is_lookup(each):
            chain = _leading(instructions[:index], each)
            found.indexed.update([part.argval for part in chain if _operation(part) in _NAMED][-1:])
        if operation == "IMPORT_NAME":
            found.imports.add("." * instructions[index - 2].argval + each.argval)
        elif isinstance(constant, CodeType):
            _collect(constant, free & set(constant.co_freevars), found)
        elif operation == "LOAD_GLOBAL" and not _is_local(each, free):
            found.variables.add(each.argval)
        elif operation in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            found.words.add(each.argval)
        elif isinstance(constant, str):
            found.words.add(constant)


def _is_local(instruction: dis.Instruction, free: set[str]) -> bool:
    is_cell = instruction.opcode in dis.hasfree and instruction.argval not in free
    return is_cell or instruction.opcode in dis.haslocal


def _uses_whole(following: Sequence[dis.Instruction]) -> bool:
    """Return whether these instructions use all of a mapping that has just been loaded."""
    first, last = following[0], following[-1]
    if first.opname in ("DICT_MERGE", "DICT_UPDATE", "GET_ITER"):
        return True
    if _operation(first) == "LOAD_ATTR":
        is_free_key = first.argval == "get" and last.opcode not in dis.hasconst
        return is_free_key or first.argval in ("items", "values", "keys")
    return _is_lookup(last) and first.opcode not in dis.hasconst


def _is_lookup(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _note_change(
    code: CodeType,
    instructions: Sequence[dis.Instruction],
    index: int,
    free: set[str],
    to: BytecodeInfo,
) -> None:
    """If this instruction changes a variable or a member that outlasts the call, note its name."""
    this = instructions[index]
    if this.opname in ("STORE_GLOBAL", "STORE_DEREF") and not _is_local(this, free):
        to.modified_variables.add(this.argval)
    mutates = _operation(this) == "LOAD_ATTR" and _MUTATOR.fullmatch(this.argval)
    if not (mutates or this.opname in ("STORE_ATTR", "STORE_SUBSCR")):
        return
    chain = _leading(instructions[:index], this)
    if not chain or (_is_local(chain[0], free) and chain[0].argval != "self"):
        return
    key = _constant(code, instructions[index - 1]) if this.opname == "STORE_SUBSCR" else None
    if this.opname == "STORE_ATTR" or isinstance(key, str):
        to.modified_members.add(key or this.argval)
    elif named := [each for each in chain if _operation(each) in _NAMED]:
        is_member = _operation(named[-1]) == "LOAD_ATTR"
        (to.modified_members if is_member else to.modified_variables).add(named[-1].argval)


def _leading(before: Sequence[dis.Instruction], last: dis.Instruction) -> list[dis.Instruction]:
    """Return the instructions whose expressions begin where that of `last` does.

    For `a.b(c).d`, those load `a` and `b`, and make the call.
    """
    whole = _span(last)
    return [each for each in before if whole and (_span(each) or [()])[0] == whole[0]]


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Return where the instruction's expression begins and ends in the source."""
    at: Any = instruction.positions
    if at is None or None in at:
        return None
    return (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset)


def _without_effect(instructions: Sequence[dis.Instruction], free: set[str]) -> set[int]:
    """Return the instructions of statements that cannot change the result, and of their conditions.

    Those are a `raise`, and a call whose value is dropped if it reports or is given no local.
    """
    found: set[int] = set()
    for index, each in enumerate(instructions):
        raises = each.opname == "RAISE_VARARGS"
        dropped = each.opname == "POP_TOP" and instructions[index - 1].opname.startswith("CALL")
        if (raises or dropped) and (whole := _span(instructions[index - dropped])):
            first = index - dropped
            while first and _is_within(_span(instructions[first - 1]), whole):
                first -= 1
            statement = instructions[first : index + raises]
            callee = (
                p.argval for p in _leading(statement, statement[-1]) if p.opcode in dis.hasname
            )
            reports = not raises and _REPORT.fullmatch(["", *callee][-1])
            if raises or reports or not any(_is_local(part, free) for part in statement):
                found.update(range(first, index + 1))
    for index in reversed(range(len(instructions))):
        if instructions[index].opname.startswith("POP_JUMP"):
            guarded = range(index + 1, _target(instructions, instructions[index]))
            if guarded and found.issuperset(guarded):
                first = index
                while first and not _ends_statement(instructions[first - 1]):
                    first -= 1
                found.update(range(first, index + 1))
    return found


def _is_within(inner: Any, outer: Any) -> bool:
    return inner is not None and outer[0] <= inner[0] and inner[1] <= outer[1]


def _ends_statement(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name.startswith(_STATEMENT_ENDS) or name == "POP_TOP" or instruction.opcode in _JUMPS
