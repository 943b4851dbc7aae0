"""Computes digests of a function's bytecode, and finds the names that its result depends on.

Bytecode is used because a worker on another machine, or Python's prompt, has no source. It also
makes the digests independent of comments and docstrings.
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

_IGNORED_OPCODES = {
    "NOP",
    "EXTENDED_ARG",
    "RESUME",
    "PRECALL",
    "PUSH_NULL",
    "COPY_FREE_VARS",
    "NOT_TAKEN",
}
# The compiler chooses among these by where a name was bound.
_SYNONYMS = {"LOAD_DEREF": "LOAD_GLOBAL", "LOAD_NAME": "LOAD_GLOBAL", "LOAD_METHOD": "LOAD_ATTR"}
# Methods that change their object, including torch's in-place ones, which end in an underscore.
_MUTATOR = re.compile(
    r"append(?:left)?|extend|insert|pop(?:left)?|setdefault|update|[a-z]\w*[a-z]_"
)
_REPORTING_CALL = re.compile(
    r"print|(?:log|save|add)_[a-z]+|log|save(?:fig)?|dump|debug|info|warn(?:ing)?|write|stop"
)
_NAMED_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_STATEMENT_ENDS = ("STORE_", "DELETE_", "RETURN_", "YIELD_", "JUMP_FORWARD", "JUMP_BACKWARD")


@dataclass
class BytecodeInfo:
    """Holds a function's bytecode digests, and the names that the function reads and changes.

    Nested functions are included.

    Attributes:
        digests: Two digests. One covers the instructions, and its key is this interpreter's cache
            tag, such as `"cpython-312"`. The other, under `"words"`, covers only names, operators
            and constants, so that other Python versions can compare it.
        variables: The globals and closure variables that the function reads.
        words: The attribute names and string constants that it reads.
        imports: The modules that it imports, with a leading dot for each relative level.
        used_whole: The variables and attributes that it unpacks, iterates, or indexes by a key
            that is not a constant.
        indexed: The variables and attributes that it subscripts, as in `a[i]`.
        modified_variables: The variables that it changes, which are state and not settings.
        modified_members: The attributes and keys that it changes, of `self` or an outer variable.
    """

    digests: dict[str, str]
    variables: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    used_whole: set[str] = field(default_factory=set)
    indexed: set[str] = field(default_factory=set)
    modified_variables: set[str] = field(default_factory=set)
    modified_members: set[str] = field(default_factory=set)


def analyze(code: CodeType) -> BytecodeInfo:
    """Return the digests of a code object, and the names that it reads, imports and changes.

    Names that are read only to log or to raise are left out.
    """
    portable = {*code.co_freevars, *_portable_words(code)}
    info = BytecodeInfo(
        {sys.implementation.cache_tag: _hash(_normalize(code)), "words": _hash(sorted(portable))}
    )
    _collect_names(code, set(code.co_freevars), info)
    return info


def _hash(value: Any) -> str:
    """Return a short SHA-256 digest of a value's `repr`."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Return a code object's instructions, except bookkeeping ones such as `NOP` and `RESUME`."""
    return [op for op in dis.get_instructions(code) if op.opname not in _IGNORED_OPCODES]


def _operation(instruction: dis.Instruction) -> str:
    """Return an instruction's opcode name, with one name for all equivalent load opcodes.

    For example, `LOAD_METHOD` becomes `LOAD_ATTR`.
    """
    return _SYNONYMS.get(instruction.opname, instruction.opname)


def _constant(code: CodeType, instruction: dis.Instruction) -> Any:
    """Return the constant that an instruction loads, or None if it loads none."""
    return code.co_consts[instruction.arg or 0] if instruction.opcode in dis.hasconst else None


def _jump_target(instructions: Sequence[dis.Instruction], jump: dis.Instruction) -> int:
    """Return the index in `instructions` that a jump goes to."""
    return sum(op.offset < jump.argval for op in instructions)


def _normalize(code: CodeType) -> list[Any]:
    """Return the instructions in a form that ignores offsets and the names of local variables."""
    instructions = _instructions(code)
    normalized: list[Any] = [code.co_argcount, code.co_kwonlyargcount]
    for op in instructions:
        argument = op.argval
        if op.opcode in _JUMPS:
            argument = _jump_target(instructions, op)
        elif op.opcode in dis.haslocal:
            argument = op.arg  # Its index is used, so that a local variable may be renamed.
        elif isinstance(constant := _constant(code, op), CodeType):
            argument = _normalize(constant)
        elif op.opcode in dis.hasconst:
            argument = sorted(map(ascii, constant)) if type(constant) is frozenset else constant
        normalized.append((_operation(op), argument))
    return normalized


def _portable_words(code: CodeType) -> Iterator[str]:
    """Yield the names, operators and constants in bytecode, for a digest across Python versions.

    Opcodes are left out, since they differ between versions.
    """
    for op in _instructions(code):
        constant = op.argval if op.opname == "LOAD_SMALL_INT" else _constant(code, op)
        if isinstance(constant, CodeType):
            yield from _portable_words(constant)
        elif op.opcode in dis.hasname:
            yield op.argval
        elif op.opname == "BINARY_OP" and op.argrepr != "[]":
            yield op.argrepr
        else:
            items = constant if isinstance(constant, tuple | frozenset) else (constant,)
            yield from (ascii(item) for item in items if type(item) in (int, float, str))


def _collect_names(code: CodeType, free: set[str], info: BytecodeInfo) -> None:
    """Add the names that the code and its nested functions read, import or change to `info`."""
    instructions = _instructions(code)
    inert = _inert_instructions(instructions, free)
    for index, op in enumerate(instructions):
        operation, constant = _operation(op), _constant(code, op)
        if code.co_name != "__init__":
            _record_mutation(code, instructions, index, free, info)
        if index in inert:
            continue
        if operation in _NAMED_LOADS and _uses_whole(instructions[index + 1 : index + 3]):
            info.used_whole.add(op.argval)
        if _is_lookup(op):
            chain = _receiver_chain(instructions[:index], op)
            info.indexed.update(
                [part.argval for part in chain if _operation(part) in _NAMED_LOADS][-1:]
            )
        if operation == "IMPORT_NAME":
            info.imports.add("." * instructions[index - 2].argval + op.argval)
        elif isinstance(constant, CodeType):
            _collect_names(constant, free & set(constant.co_freevars), info)
        elif operation == "LOAD_GLOBAL" and not _is_local(op, free):
            info.variables.add(op.argval)
        elif operation in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            info.words.add(op.argval)
        elif isinstance(constant, str):
            info.words.add(constant)


def _is_local(instruction: dis.Instruction, free: set[str]) -> bool:
    """Return whether an instruction's variable is local to one call of the analyzed function.

    `free` names the variables of enclosing functions, which are not local.
    """
    is_cell = instruction.opcode in dis.hasfree and instruction.argval not in free
    return is_cell or instruction.opcode in dis.haslocal


def _uses_whole(following: Sequence[dis.Instruction]) -> bool:
    """Return whether the code may use every item of a container that it has just loaded.

    `following` holds the instructions after that load. They may use every item if they iterate over
    the container, unpack it with `**`, or index it by a key that is not a constant.
    """
    first, last = following[0], following[-1]
    if first.opname in ("DICT_MERGE", "DICT_UPDATE", "GET_ITER"):
        return True
    if _operation(first) == "LOAD_ATTR":
        is_free_key = first.argval == "get" and last.opcode not in dis.hasconst
        return is_free_key or first.argval in ("items", "values", "keys")
    return _is_lookup(last) and first.opcode not in dis.hasconst


def _is_lookup(instruction: dis.Instruction) -> bool:
    """Return whether an instruction is a subscript, as in `a[b]`."""
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _record_mutation(
    code: CodeType,
    instructions: Sequence[dis.Instruction],
    index: int,
    free: set[str],
    info: BytecodeInfo,
) -> None:
    """Record in `info` the variable, attribute or key that `instructions[index]` modifies, if any.

    Changes to local variables, other than to the members of `self`, are ignored.
    """
    instruction = instructions[index]
    if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF") and not _is_local(instruction, free):
        info.modified_variables.add(instruction.argval)
    mutates = _operation(instruction) == "LOAD_ATTR" and _MUTATOR.fullmatch(instruction.argval)
    if not (mutates or instruction.opname in ("STORE_ATTR", "STORE_SUBSCR")):
        return
    chain = _receiver_chain(instructions[:index], instruction)
    if not chain or (_is_local(chain[0], free) and chain[0].argval != "self"):
        return
    key = _constant(code, instructions[index - 1]) if instruction.opname == "STORE_SUBSCR" else None
    if instruction.opname == "STORE_ATTR" or isinstance(key, str):
        info.modified_members.add(key or instruction.argval)
    elif named := [op for op in chain if _operation(op) in _NAMED_LOADS]:
        is_member = _operation(named[-1]) == "LOAD_ATTR"
        (info.modified_members if is_member else info.modified_variables).add(named[-1].argval)


def _receiver_chain(
    before: Sequence[dis.Instruction], last: dis.Instruction
) -> list[dis.Instruction]:
    """Return the instructions that compute the object on which the instruction `last` acts.

    They are the instructions in `before` whose expression starts at the same source position as
    that of `last`. If `last` loads `d` in `a.b(c).d`, they load `a` and `b`, and make the call.
    """
    span = _span(last)
    return [op for op in before if span and (_span(op) or [()])[0] == span[0]]


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Return where the instruction's expression begins and ends in the source."""
    positions: Any = instruction.positions
    if positions is None or None in positions:
        return None
    start = positions.lineno, positions.col_offset
    return start, (positions.end_lineno, positions.end_col_offset)


def _inert_instructions(instructions: Sequence[dis.Instruction], free: set[str]) -> set[int]:
    """Return the indices of the instructions that are assumed not to affect a function's result.

    These are the instructions of:

    - a `raise` statement;
    - a call whose value is discarded, if it only reports, like `print`, or uses no local variable;
    - a condition that guards only such statements.
    """
    inert: set[int] = set()
    for index, op in enumerate(instructions):
        raises = op.opname == "RAISE_VARARGS"
        dropped = op.opname == "POP_TOP" and instructions[index - 1].opname.startswith("CALL")
        if (raises or dropped) and (span := _span(instructions[index - dropped])):
            first = index - dropped
            while first and _is_within(_span(instructions[first - 1]), span):
                first -= 1
            statement = instructions[first : index + raises]
            callee = (
                p.argval
                for p in _receiver_chain(statement, statement[-1])
                if p.opcode in dis.hasname
            )
            reports = not raises and _REPORTING_CALL.fullmatch(["", *callee][-1])
            if raises or reports or not any(_is_local(part, free) for part in statement):
                inert.update(range(first, index + 1))
    for index in reversed(range(len(instructions))):
        if instructions[index].opname.startswith("POP_JUMP"):
            guarded = range(index + 1, _jump_target(instructions, instructions[index]))
            if guarded and inert.issuperset(guarded):
                first = index
                while first and not _ends_statement(instructions[first - 1]):
                    first -= 1
                inert.update(range(first, index + 1))
    return inert


def _is_within(inner: Any, outer: Any) -> bool:
    """Return whether one source span lies inside another."""
    return inner is not None and outer[0] <= inner[0] and inner[1] <= outer[1]


def _ends_statement(instruction: dis.Instruction) -> bool:
    """Return whether an instruction is the last of a statement, or a jump."""
    name = instruction.opname
    return name.startswith(_STATEMENT_ENDS) or name == "POP_TOP" or instruction.opcode in _JUMPS
