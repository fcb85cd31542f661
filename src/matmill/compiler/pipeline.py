"""Turns a buffer graph into steps: it partitions, plans each group, and places intermediates."""

from collections.abc import Iterable, Sequence

from matmill.compiler.bounds import check_bounds
from matmill.compiler.buffers import BufferGraph, Node, Tensor
from matmill.compiler.fusion import needed_nodes, partition
from matmill.compiler.jobs.actions import Action, Machine, Storage
from matmill.compiler.jobs.attention import lower_attention
from matmill.compiler.jobs.fused import lower_group
from matmill.compiler.jobs.grouped import lower_grouped
from matmill.compiler.jobs.moves import lower_move
from matmill.compiler.jobs.ordered import ORDERED, lower_ordered
from matmill.compiler.jobs.paged import lower_paged
from matmill.compiler.jobs.sharing import SMALL_BYTES, share_inputs
from matmill.compiler.memory import FOR_EVER, Buffer, place, unfused_peak
from matmill.compiler.ops.packed_parts import origin_of
from matmill.cpu.runtime.code import FIRST_ARGUMENT, LITERALS_OFFSET, PROGRAM_ARGUMENT, Step
from matmill.jit.records import WORD
from matmill.layout.axes import CACHE_LINE
from matmill.layout.sizes import largest, maximum, typical

#: Planning takes about 0.1 ms for each.
_MOST_STEPS = 250_000
#: All the addresses that a process has. Within it, no size or offset of a plan overflows.
_MOST_BYTES = 1 << 47
#: From this size on, memory may come as new pages, which are zeros until they are touched.
_NEW_PAGES = 1 << 20
#: For the nodes that are never fused, and do more than move values.
_ALONE = {**dict.fromkeys(ORDERED, lower_ordered), "paged": lower_paged, "grouped": lower_grouped}


class Lowered:
    """The program takes the graph's arguments, an array for each result, and perhaps an arena."""

    def __init__(self, graph: BufferGraph, outputs: Sequence[Tensor], machine: Machine) -> None:
        origins = [origin_of(x.node) for x in outputs]
        viewed = [node for x in origins for node in (x.node, *[index for index, _ in x.moves])]
        #: The nodes that the caller's `outputs` lie in, if the graph computes them.
        self.results = results = [node for node in dict.fromkeys(viewed) if not node.is_given]
        #: Those of them that must be allocated as zeros.
        self.zeroed = [x for x in results if _is_worth_zeroed_pages(graph, x)]
        for node in self.zeroed:
            node.operation, node.inputs, node.working = "empty", (), None
        self.graph, nodes = graph, needed_nodes(graph, results)
        check_bounds(nodes, outputs)
        groups, stored = partition(graph, nodes, results)
        _check_limits(len(groups), stored)
        storage = Storage(nodes, groups, results)
        self._has_picks = any(node.operation == "pick" for node in nodes)
        packed = {x.node: x.header.nbytes for node in nodes for x in node.inputs if x.header}
        has_loops = any(node.operation == "jump" and node.detail.length for node in nodes)
        machine = machine.for_weights(packed.values(), has_loops)
        actions: list[Action] = []
        for group in groups:
            if group.nodes[0].working:
                actions += lower_group(group, stored, storage, machine)
            elif group.nodes[0].operation == "attention":
                actions += lower_attention(group, storage, machine)
            else:
                lower = _ALONE.get(group.nodes[0].operation, lower_move)
                actions += lower(group.nodes[0], storage, machine)

        shares = sum(group.products for group in groups) > 1 or machine.threads > 1
        self.actions = share_inputs(graph, actions, only_small=False) if shares else actions
        self._place()
        if any(type(x) is Buffer and x.most > SMALL_BYTES for x in self._buffers):
            allocated = largest(self.arena_bytes + sum(x.nbytes for x in results))
            if allocated > unfused_peak(nodes, results):
                self.actions = share_inputs(graph, actions, only_small=True)
                self._place()

    @property
    def arena_argument(self) -> int:
        return FIRST_ARGUMENT + self.graph.arity + len(self.graph.numbers) + len(self.results)

    def steps(self) -> tuple[list[Step], int]:
        """Compile the kernels. Return the steps and the size of the arena, which may be 0."""
        arena, steps, shared_bytes = self.arena_argument, [], 0
        first_result = arena - len(self.results)

        def binding(owner: Node | Buffer, offset: int) -> tuple[int, int]:
            if buffer := self._buffers.get(owner):
                argument = arena if buffer.result is None else first_result + buffer.result
                return argument, buffer.offset + offset
            assert isinstance(owner, Node)
            if owner.operation == "input":
                return FIRST_ARGUMENT + owner.detail, offset
            is_size = owner.operation == "size"  # Those follow the literals.
            start = len(self.graph.literals) + owner.detail * WORD if is_size else owner.detail
            return PROGRAM_ARGUMENT, LITERALS_OFFSET + start + offset

        targets = self._jump_targets()
        for own, action in enumerate(self.actions):
            job = action.planned.job()
            bindings = [word for location in action.locations for word in binding(*location)]
            moves = [(number, stride, *binding(x, 0)) for number, stride, x in action.moves]
            if job.shared_bytes:
                bindings += arena, self.arena_bytes
                shared_bytes = maximum(shared_bytes, job.shared_bytes)
            steps.append(Step(job, bindings, action.on_error, moves, targets.get(own, own) - own))
        uses_arena = shared_bytes or any(x.result is None for x in self._buffers.values())
        return steps, self.arena_bytes + shared_bytes + CACHE_LINE if uses_arena else 0

    def _jump_targets(self) -> dict[int, int]:
        """By the number of a step that may jump, that of the step after which it goes on."""
        numbers = {x.jump: number for number, x in enumerate(self.actions) if x.jump}
        return {x: numbers[node.detail.target or node] for node, x in numbers.items()}

    def _lifetimes(self) -> tuple[dict[Node | Buffer, int], dict[Node | Buffer, int]]:
        """The first and last step of each. What enters or leaves a loop lives through it all."""
        firsts: dict[Node | Buffer, int] = {}
        lasts: dict[Node | Buffer, int] = {}
        for number, action in enumerate(self.actions):
            for owner in action.owners:
                firsts.setdefault(owner, number)
                lasts[owner] = number
        firsts.update(dict.fromkeys(self.zeroed, -1))
        lasts.update(dict.fromkeys(self.results, FOR_EVER))
        for end, start in self._jump_targets().items():
            head = self.actions[start].jump
            for owner in {x for action in self.actions[start:end] for x in action.owners}:
                is_older = head and isinstance(owner, Node) and owner.number < head.number
                if is_older or lasts[owner] > end:
                    firsts[owner], lasts[owner] = min(firsts[owner], start), max(lasts[owner], end)
        return firsts, lasts

    def _place(self) -> None:
        if self._has_picks:
            self.actions = [action.without_picks() for action in self.actions]
        first_uses, last_uses = self._lifetimes()

        buffers: dict[Node | Buffer, Buffer] = {}
        for number, action in enumerate(self.actions):
            for new, old in action.donations:
                dies = old in buffers and buffers[old].last == number
                if dies and new not in buffers and first_uses[new] == number < last_uses[new]:
                    buffers[new] = buffers[old]
                    buffers[new].last = last_uses[new]
            for owner in action.owners:
                if owner not in buffers and (isinstance(owner, Buffer) or not owner.is_given):
                    size = owner.size if isinstance(owner, Buffer) else owner.nbytes
                    buffers[owner] = Buffer(size, first_uses[owner], last_uses[owner])

        for number, node in enumerate(self.results):
            if node in buffers:
                buffers[node].result = number
        distinct = dict.fromkeys(buffers.values())
        temporaries = [x for x in distinct if x.result is None]
        self.arena_bytes = place(temporaries, [x for x in distinct if x.result is not None])
        if self.arena_bytes > _MOST_BYTES:
            raise MemoryError(f"a program's intermediates need {self.arena_bytes} bytes at once")
        self._buffers = buffers


def _is_worth_zeroed_pages(graph: BufferGraph, node: Node) -> bool:
    if node.operation != "cast" or (value := node.inputs[0]).node.operation != "literal":
        return False
    is_zero = not any(graph.literals[value.node.detail :][: value.node.nbytes])
    return is_zero and typical(node.nbytes) >= _NEW_PAGES


def _check_limits(steps: int, stored: Iterable[Node]) -> None:
    if steps > _MOST_STEPS:
        raise ValueError(f"a program has {steps} steps, but may have at most {_MOST_STEPS}")
    most = max((largest(node.nbytes) for node in stored if not node.is_given), default=0)
    if most > _MOST_BYTES:
        raise MemoryError(f"cannot allocate {most} bytes: no process can address so many")
