"""The recorder's functions, from the library that is preloaded as the CUDA driver."""

from __future__ import annotations

import ctypes
from typing import Any, Callable, NoReturn

_library = ctypes.PyDLL("libcuda.so.1")
_library.oomless_export.restype = ctypes.c_char_p


def abandon(kind: str, text: str) -> NoReturn:
    """Ends the whole run without a verdict. The launcher turns the note into a message."""
    _library.oomless_abandon(kind.encode(), text.encode(errors="replace"))
    raise SystemExit(1)


_functions: dict[str, Any] = {}
_missing = _library.oomless_export(ctypes.py_object(_functions))
if _missing:
    abandon("refused", f"This Python does not export {_missing.decode()}. Check with CPython 3.8 or later.")

# (what the recorder may call or use, by name; addresses of a tensor, its storage, its data, and the allocator of
# pinned memory) -> it worked
attach: Callable[[dict[str, Any], int, int, int, int], int] = _functions["attach"]
# (rank or -1, ranks that this process stands for, torch version, allocator settings)
identify: Callable[[int, int, str, str], None] = _functions["identify"]
# (operator name, PyTorch's own kernel, scope) -> a kernel that records
kernel: Callable[[str, Callable[..., Any], int], Callable[..., Any]] = _functions["kernel"]
# (name, class, the parent's handle) -> a handle
declare_module: Callable[[str, str, int | None], int] = _functions["declare_module"]
# How many module calls, backward passes and operators this thread is inside.
call_depth: Callable[[], int] = _functions["call_depth"]
# (module handle, training, args, kwargs), then (output)
begin_call: Callable[[int, bool, Any, Any], None] = _functions["begin_call"]
end_call: Callable[[Any], None] = _functions["end_call"]
enter_phase: Callable[[int], None] = _functions["enter_phase"]
begin_backward: Callable[[], None] = _functions["begin_backward"]
end_backward: Callable[[], None] = _functions["end_backward"]
# These three do not return once the run has shown enough.
count_backward: Callable[[], None] = _functions["count_backward"]
count_step: Callable[[], None] = _functions["count_step"]
count_pass: Callable[[bool], None] = _functions["count_pass"]
# (tensor, role, owner's handle, name)
tag: Callable[[Any, int, int | None, str], None] = _functions["tag"]
truth_of: Callable[[Any], int] = _functions["truth_of"]
make_unknown: Callable[[Any], None] = _functions["make_unknown"]
compute_all: Callable[[bool], None] = _functions["compute_all"]
emptied_cache: Callable[[], None] = _functions["emptied_cache"]
measure_host: Callable[[], None] = _functions["measure_host"]
# (pinned tensor, whether it is filled from a file rather than written to one)
disk_access: Callable[[object, bool], None] = _functions["disk_access"]
exiting: Callable[[], None] = _functions["exiting"]

# What was last entered as validation has turned out to be training.
retract_validation: Callable[[], None] = _functions["retract_validation"]
# How often the script's operators have written to the tensor's memory.
times_written: Callable[[object], int] = _functions["times_written"]
# False for a CUDA tensor that a plan keeps in host memory.
is_on_card: Callable[[object], int] = _functions["is_on_card"]
steps_ended: Callable[[], int] = _functions["steps_ended"]
# Whether the run goes on after its steps are alike, whether it has got so far, and whether it may pass over steps.
looks_ahead: Callable[[], int] = _functions["looks_ahead"]
has_settled: Callable[[], int] = _functions["has_settled"]
may_pass_over: Callable[[], int] = _functions["may_pass_over"]
# (operators) Counts towards the run's bound.
add_work: Callable[[int], None] = _functions["add_work"]
work_done: Callable[[], int] = _functions["work_done"]
percent_of_work: Callable[[], int] = _functions["percent_of_work"]
# This step has not shown all that it would in full, so another run records it.
ask_for_retake: Callable[[], None] = _functions["ask_for_retake"]
# 0 while the run is being recorded, else OVER_STEPS or OVER_PASSES.
passing: Callable[[], int] = _functions["passing"]
# (signature, kind) -> it has been seen at this line, and is being passed over. If it is news, recording goes on.
repeats: Callable[[int, int], int] = _functions["repeats"]
# Around a module call: -> a watch; (results) -> the bytes that it keeps beside them, or None if one is older memory.
begin_watch: Callable[[], int] = _functions["begin_watch"]
end_watch: Callable[[object], int | None] = _functions["end_watch"]
# (watch) -> all that the call kept has been freed
is_released: Callable[[int], int] = _functions["is_released"]
# While true, this thread's operators only allocate for what is passed over, and are not looked at.
standing_in: Callable[[bool], None] = _functions["standing_in"]
# (bytes, graphs) that real calls would be keeping; negative once they would not.
withhold: Callable[[int, int], None] = _functions["withhold"]
# (gradients) that the agent holds on to, and that the script would have freed.
keep_gradients: Callable[[object], None] = _functions["keep_gradients"]
# The gradients that were handed out are the script's own from now on.
release_stand_ins: Callable[[], None] = _functions["release_stand_ins"]
# (Collectives of src/record/fast_forward.h) -> the setting before
set_collectives: Callable[[int], int] = _functions["set_collectives"]
collectives_exchanged: Callable[[], int] = _functions["collectives_exchanged"]
# The script has ended: records where it has got to.
conclude: Callable[[], None] = _functions["conclude"]

KNOWN, GUESSED, UNKNOWN = range(3)
OVER_STEPS, OVER_PASSES = 1, 2  # Pace::Mode
OTHER, INFERENCE, TRAINING = range(3)  # Pace::Kind


def note(kind: str, text: str = "", value: int = 0, tensor: Any = None, module: int | None = None) -> None:
    """Puts a fact into the trace, with the current source line, the tensor's block and the module of that handle."""
    _functions["note"](kind, text, value, tensor, module)
