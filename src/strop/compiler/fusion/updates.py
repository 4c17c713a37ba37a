"""New contents for variables and for what a loop carries."""

from __future__ import annotations

from collections.abc import Sequence

from strop.compiler.fusion.group import Member
from strop.compiler.fusion.placement import Placement
from strop.compiler.layout import row_major
from strop.compiler.steps import Block, Buffer, Step, View
from strop.graph.core import Value


def write_back(placement: Placement, values: Sequence[Value], targets: Sequence[View], block: Block) -> None:
    """Replace each target's contents, in place where no later step needs the old ones."""
    changing = {target.buffer for target in targets}
    pairs = [
        (x, target) for x, target in zip(values, targets, strict=True) if x.size and placement.homes.get(x) != target
    ]
    copies = {}
    for x, target in pairs:
        if placement.member(x) is None:
            source = placement.memory(x)
            if source.buffer in changing or not _walkable(source, target):
                copies[target] = View(block.allocate(x.dtype, x.size), row_major(x.size))
                placement.store(x, copies[target], block)
    last_use: dict[Buffer, Step] = {}
    for step in sorted(block.steps, key=lambda step: step.position):
        last_use.update({buffer: step for buffer, _ in step.touches()})
    # A run that fails must leave all variables as they were, so none changes until nothing can fail any more.
    safe = max((x.position for x in block.steps if x.may_fail and block is placement.main), default=0)
    for x, target in pairs:
        member = placement.member(x)
        member = member if member and member.group.position > safe else None
        if not (member and member.group.block is block and _overwrite(member, target, last_use.get(target.buffer))):
            source = copies.get(target) or placement.memory(x)
            placement.copy(source if _walkable(source, target) else placement.row_major(x), target, block, str(x.node))


def _overwrite(member: Member, target: View, last_use: Step | None) -> bool:
    """Let the member's group write over `target`, if by then each old element is needed only at its own point."""
    group = member.group
    if last_use is not None and last_use.position > group.position:
        return False
    admitted = group.admit(member.places, [target])
    if not admitted or any(view.buffer.root is target.buffer and view != admitted[0] for view in group.operands):
        return False
    reads_all_along = group.results is not None and admitted[0] in group.operands
    if reads_all_along and member.places.size == group.size:
        return False
    if any(term.op == "gather" and group.operands[term.detail.operand].buffer is target.buffer for term in group.terms):
        return False
    group.write("store", member.term, admitted[0])
    return True


def _walkable(a: View, b: View) -> bool:
    return a.layout.refine(b.layout.cuts) is not None
