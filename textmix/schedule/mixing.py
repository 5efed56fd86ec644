"""Chooses the task that gives the next piece: the one that is furthest behind its due.

Each member of a mixture has an account. When a piece of size n reaches a row, every member is owed
n times its share more, and the member that gave the piece is owed n less. With the shares 1/4 and
3/4, and pieces of size 1:

    owed to a, b before     the next piece would make it     chosen
         0,     0                 1/4,  3/4                    b
       1/4,  -1/4                 1/2,  1/2                    a (the first wins a tie)
      -1/2,   1/2                -1/4,  5/4                    b
      -1/4,   1/4                   0,    1                    b, and both are at 0 again

Nothing ever resets an account, so no sequence of changes can bias the shares. A member may be a
mixture itself, which then chooses among its own members. All arithmetic on accounts is in integers,
so that every machine chooses alike.
"""

import numpy as np

from textmix.core.compiled import compiled, compiled_part

WHOLE = 1 << 30  # The weights of a mixture's members add up to this.
NEVER = 1 << 62
NOBODY = -1
ROOT = 0

# Member 0 is the whole mixture. The members of one mixture are neighbours.
MEMBER = np.dtype(
    [
        ("parent", np.int64),
        ("queue", np.int64),  # The queue that it reads, or NOBODY if it is a mixture.
        ("rate", np.float64),
        ("weight", np.int64),  # Its share among the members that are not spent, of WHOLE.
        ("owed", np.int64),  # In its parent's unit, times WHOLE. It counts what has a row.
        ("pooled", np.int64),  # What it has drawn that has no row yet, in its parent's unit.
        ("is_spent", np.int64),
        # The others are for mixtures.
        ("first", np.int64),  # Its members are `first:stop`.
        ("stop", np.int64),
        ("by_tokens", np.int64),
        ("stops_on_empty", np.int64),
        ("usual_size", np.int64),  # How large it expects the next piece to be.
        ("given", np.int64),  # What it has put into rows, in its own unit,
        ("stage_end", np.int64),  # and at what amount its rates change.
        ("counts_steps", np.int64),  # Whether those two are steps, which `lanes` counts.
        ("in_pool", np.int64),  # The sum of its members' `pooled`,
        ("pieces_in_pool", np.int64),  # and how many pieces those are.
        ("row_owner", np.int64),  # The member that has the present row to itself,
        ("owned_row", np.int64),  # and that row.
    ]
)


@compiled
def weigh(members: np.ndarray, mixture: int) -> None:
    """Sets the weights of a mixture's members from their rates."""
    total = 0.0
    largest = NOBODY
    for index in range(members[mixture].first, members[mixture].stop):
        members[index].weight = 0
        if members[index].rate > 0 and not members[index].is_spent:
            total += members[index].rate
            if largest == NOBODY or members[index].rate > members[largest].rate:
                largest = index
    if largest == NOBODY:
        return

    left = WHOLE
    for index in range(members[mixture].first, members[mixture].stop):
        if members[index].rate > 0 and not members[index].is_spent:
            members[index].weight = max(int(members[index].rate / total * WHOLE), 1)
            left -= members[index].weight
    members[largest].weight += left


@compiled_part
def furthest_behind(members: np.ndarray, mixture: int) -> int:
    """Returns the member whose turn it is, or NOBODY. Pieces in the pool count as given."""
    ahead = members[mixture].in_pool + members[mixture].usual_size
    chosen = NOBODY
    most = -NEVER
    for index in range(members[mixture].first, members[mixture].stop):
        member = members[index]
        behind = member.owed + member.weight * ahead - WHOLE * member.pooled
        if member.weight > 0 and behind > most:
            chosen = index
            most = behind
    return chosen


@compiled_part
def _amount(by_tokens: int, tokens: int, ends_example: bool) -> int:
    """An example counts with its last piece, so the same task stays next until that is drawn."""
    if by_tokens:
        return max(tokens, 1)
    return 1 if ends_example else 0


@compiled_part
def count_in_pool(
    members: np.ndarray, member: int, tokens: int, ends_example: bool, change: int
) -> None:
    """Notes that a member's piece has entered the pool (+1), or left it (-1)."""
    while member != ROOT:
        parent = members[member].parent
        amount = change * _amount(members[parent].by_tokens, tokens, ends_example)
        members[member].pooled += amount
        members[parent].in_pool += amount
        members[parent].pieces_in_pool += change
        member = parent


@compiled_part
def count_as_given(members: np.ndarray, member: int, tokens: int, ends_example: bool) -> bool:
    """Notes that a member's piece has reached a row. Returns whether that ends a stage."""
    ends_stage = False
    while member != ROOT:
        parent = members[member].parent
        amount = _amount(members[parent].by_tokens, tokens, ends_example)
        if members[member].weight > 0:  # A member may be spent while its last pieces wait.
            for index in range(members[parent].first, members[parent].stop):
                members[index].owed += amount * members[index].weight
            members[member].owed -= amount * WHOLE

        if not members[parent].counts_steps:
            members[parent].given += amount
        ends_stage |= members[parent].given >= members[parent].stage_end
        member = parent
    return ends_stage


@compiled_part
def retire(members: np.ndarray, member: int) -> None:
    """Leaves the share of a member that has run out to the others."""
    parent = members[member].parent
    members[member].is_spent = True
    if members[parent].stops_on_empty:
        for index in range(members[parent].first, members[parent].stop):
            members[index].is_spent = True
    weigh(members, parent)
