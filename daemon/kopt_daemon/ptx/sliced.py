"""A kernel cut down to its addresses, with what is known of each access before anything runs."""

import re
from functools import cached_property, lru_cache

from kopt_daemon.ptx.dependence import Dependence
from kopt_daemon.ptx.machine import Step, lay_out
from kopt_daemon.ptx.sites import AccessSite, inputs_of
from kopt_daemon.ptx.steps import assemble, checking_divisor, value_step, zero_step
from kopt_daemon.ptx.syntax import Module, flatten, parse_module

_UNKNOWABLE = re.compile(r"%(?:clock|globaltimer|n?smid|n?cluster|gridid|envreg|pm\d|is_explicit)")
_NONE: frozenset[int] = frozenset()


class SlicedKernel:
    """A guess is an instruction whose result the tracer makes up: a load from a buffer, or one it does not model."""

    def __init__(self, module: Module, entry: str) -> None:
        self.files = module.files
        self.graph = graph = Dependence(flatten(module, entry))
        self.layout = lay_out(graph.kernel)
        self._guesses = {index for index in graph.needed if self._reads_the_unknown(index)}
        self.blocks = assemble(graph, self.layout, graph.needed, self._step)
        self._through_data = graph.spread(self._guesses, graph.data_inputs)
        self._through_anything = graph.spread(self._guesses, graph.all_inputs)

    def _step(self, index: int) -> Step:
        step = value_step(self.graph, index, self.layout)
        if step is None:
            self._guesses.add(index)
        instruction = self.graph.kernel.instructions[index]
        return checking_divisor(step, index, instruction, self.layout) if step else zero_step(instruction)

    def _reads_the_unknown(self, index: int) -> bool:
        if index not in self.graph.sites:
            return any(map(_UNKNOWABLE.match, inputs_of(self.graph.kernel.instructions[index])))
        site = self.graph.sites[index][0]
        if site.kind == "load" and site.space == "shared":
            return self.has_untraceable
        return site.kind == "atomic" or (site.kind == "load" and site.space not in ("param", "local"))

    @cached_property
    def has_untraceable(self) -> bool:
        return any(self.graph.kernel.instructions[index].opcode != "trap" for index in self.graph.stops)

    @cached_property
    def stores_matter(self) -> bool:
        """Whether any address or branch depends on what is kept in shared or local memory."""
        return any(
            site.kind == "store" and index in self.graph.needed
            for index, sites in self.graph.sites.items()
            for site in sites
        )

    @cached_property
    def reads_grid_size(self) -> bool:
        instructions = self.graph.kernel.instructions
        return any("%nctaid" in name for index in self.graph.needed for name in inputs_of(instructions[index]))

    @cached_property
    def has_guessed_branches(self) -> bool:
        return any(not self.is_surely_reached(site.index) for site in self.graph.observed)

    @cached_property
    def has_thresholds(self) -> bool:
        """Whether float arguments decide if an access happens, with no data, and decide no address or loop."""
        graph = self.graph
        loads = (site for index in graph.needed for site in graph.sites.get(index, ()) if site.space == "param")
        floats = [site.index for site in loads if site.kind == "load" and site.instruction.modifiers[-1][0] == "f"]
        reached = graph.spread(floats, graph.data_inputs).keys()
        addresses = [index for site in graph.observed for index in graph.address_inputs(site)]
        exits = [block.instructions[-1] for block in graph.blocks if block.loop_exit is not None]
        branches = {index for site in graph.observed for index in graph.controllers(site.index)}
        return reached.isdisjoint([*addresses, *exits]) and not reached.isdisjoint(branches - self._through_data.keys())

    @cached_property
    def loop_bounds(self) -> frozenset[int]:
        """The guesses that decide when a loop with accesses in it ends."""
        exits = [block.instructions[-1] for block in self.graph.blocks if block.loop_exit is not None]
        return _NONE.union(*(self._through_data.get(index, _NONE) for index in exits if not self._is_assertion(index)))

    def _is_assertion(self, branch: int) -> bool:
        after = self.graph.blocks[self.graph.block_of[branch].loop_exit or 0]
        return any(index in self.graph.stops for index in after.instructions)

    def address_guesses(self, site: AccessSite) -> frozenset[int]:
        if not self._guesses:
            return _NONE
        return _NONE.union(*(self._through_data.get(index, _NONE) for index in self.graph.address_inputs(site)))

    def index_guesses(self, site: AccessSite) -> frozenset[int]:
        """Those whose values are part of the address, not merely compared, as a sort's keys are."""
        return _NONE.union(*(self._as_values.get(index, _NONE) for index in self.graph.address_inputs(site)))

    @cached_property
    def _as_values(self) -> dict[int, frozenset[int]]:
        def inputs(index: int) -> list[int]:
            is_comparison = self.graph.kernel.instructions[index].opcode in ("setp", "set")
            return [] if is_comparison else self.graph.data_inputs(index)

        return self.graph.spread(self._guesses, inputs)

    def is_plain_load(self, index: int) -> bool:
        return self.graph.kernel.instructions[index].opcode in ("ld", "ldu")

    def is_surely_reached(self, index: int) -> bool:
        """Whether the threads that the tracer sends here come here whatever the buffers hold."""
        return self._through_anything.keys().isdisjoint(self.graph.controllers(index))

    def is_surely_computed(self, index: int) -> bool:
        """Whether that holds for the instruction's operands too."""
        return index not in self._through_anything and self.is_surely_reached(index)

    def follows_loads_alone(self, site: AccessSite) -> bool:
        """Whether it happens as traced if the buffers hold what the tracer takes them to."""
        inputs = (*self.graph.address_inputs(site), *self.graph.controllers(site.index))
        return all(self.is_plain_load(guess) for index in inputs for guess in self._through_anything.get(index, _NONE))

    def is_certain(self, site: AccessSite) -> bool:
        inputs = self.graph.address_inputs(site)
        return self.is_surely_reached(site.index) and self._through_anything.keys().isdisjoint(inputs)


@lru_cache(maxsize=32)
def slice_kernel(ptx: str, entry: str) -> SlicedKernel | None:
    """None if the PTX does not define `entry`."""
    module = parse_module(ptx)
    return SlicedKernel(module, entry) if entry in module.functions else None
