"""Every diagnosis rule.

To add one, write a function that yields findings in memory.py, instructions.py or resources.py, and list it here. A
predicted rule reads `StaticEvidence` and yields `predicted(...)`; a measured one reads `Evidence` and yields
`measured(...)`. Where both give one code on one line, the measurement takes over the prediction's cause and quick fix.
A rule says nothing rather than guess.

Each rule gives its own `fix`. A search acts on its code only where `removes` in search/tuner/transformations.py or
`findings` in a target's methods.toml names it.
"""

from kopt_daemon.diagnosis.rules import instructions, memory, resources

COMPILER_RULES = (resources.predict_register_spills,)
"""Predicted from the compiled kernel alone, so they hold even where no launch is known."""
PREDICTED_RULES = (resources.predict_underfilled, memory.predict_wasteful_accesses, instructions.predict_fp64)
"""Predicted from the PTX and one launch, with no GPU."""
LAUNCH_RULES = (resources.underfilled,)
"""Measured from whole-kernel metrics, which arrive first."""
LINE_RULES = (
    memory.uncoalesced_accesses,
    memory.bank_conflicts,
    memory.atomic_contention,
    memory.repeated_atomics,
    memory.narrow_accesses,
    resources.register_spills,
    instructions.unused_tensor_cores,
    instructions.accidental_fp64,
    instructions.integer_divisions,
    instructions.divergence,
    instructions.barrier_stalls,
)
"""Measured from each instruction's counters and stall samples."""
OUTRANKED_BY = {
    "narrow-access": ("uncoalesced-access", "atomic-contention", "tensor-cores-unused"),
    "divergence": ("atomic-contention",),
}
"""A finding is dropped where its line has one of these codes, which already explain the same stall samples."""
