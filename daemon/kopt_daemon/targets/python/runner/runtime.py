"""What every worker does: set the device up, load a problem, and build its callable and its inputs."""

import inspect
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.python import PythonCase, PythonEntry, PythonOptions, PythonProblem
from kopt_daemon.core.source import Source
from kopt_daemon.targets.python.inputs import INPUT_FUNCTIONS, parse_inputs
from kopt_daemon.targets.python.runner.loading import (
    Modules,
    describe,
    is_out_of_memory,
    lacks_package,
    load,
    redirect_cuda,
    refuse_installs,
    wants_gpu,
)
from kopt_daemon.targets.python.runner.messages import MemoryShortError
from kopt_daemon.targets.python.runner.monitoring import LaunchCounter

SEED = 42
_PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_LARGE_SHARE, _FAIR_SHARE = 0.05, 0.35


def open_device(device: str) -> torch.device:
    if device == "cpu":
        return torch.device("cpu")
    try:
        torch.zeros(1, device="cuda:0")
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise (MemoryShortError if "out of memory" in cause else UnavailableError)(
            f"PyTorch cannot use the GPU: {cause}. If it can outside kopt, the isolation may be the cause: "
            "--unconfined does without it."
        ) from error
    return torch.device("cuda:0")


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """`torch.empty` and its kin give NaN, or an integer type's largest value, in C++ as in Python."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


class ProblemRuntime:
    """One to a process. `entry` is what else will be loaded there."""

    def __init__(
        self, problem: PythonProblem, entry: PythonEntry | None, device: torch.device, options: PythonOptions
    ) -> None:
        self.problem, self.device = problem, device
        self._dtype = _PRECISIONS.get(options.precision or "")
        self.title = f"The reference in {PurePath(problem.reference.path).name}"
        # Two folders may each have a module of one name. A task's own stand, as they do in its evaluator.
        theirs = entry.modules if entry else {}
        modules = theirs | problem.modules if problem.kind == "gpumode" else problem.modules | theirs
        self._clashing = any(modules[name] != source for name, source in problem.modules.items())
        self._modules = Modules(modules)
        sources = [problem.reference, *problem.modules.values(), *theirs.values()]
        self.sources: Sequence[Source] = [*sources, entry.source] if entry else sources
        self.text = "".join(source.text for source in self.sources)
        refuse_installs(self.text)
        torch.set_grad_enabled(False)
        if options.tf32:
            torch.backends.cuda.matmul.allow_tf32 = True
        self.launches = LaunchCounter(self.text, device.type == "cpu")
        if device.type == "cpu" and any(re.search(r"\.cuda\b|['\"]cuda|is_cuda", each.text) for each in self.sources):
            redirect_cuda({each.path for each in self.sources if re.search("triton|tilelang", each.text)})
        self._loaded_with: dict[str, int] | None = None

    def enter(self, case: PythonCase) -> bool:
        """Makes it the current case. True if the reference was loaded anew, as it is for other constants."""
        self.release_memory()
        self.case, self.constants = case, case.shape if self.problem.constants else {}
        if self.constants == self._loaded_with:
            return False
        name = "reference" if self.problem.kind == "gpumode" else "kopt_problem"
        with self.blaming_the_problem(), self._modules.apart(self.problem.modules) if self._clashing else nullcontext():
            self.module, self._loaded_with = load(self.problem.reference, name, self.constants), self.constants
        return True

    def load_apart(self) -> Any:
        """The reference's class or function once more, from modules that share no state with any other copy."""
        with self._modules.apart(self.problem.modules):
            return getattr(load(self.problem.reference, "kopt_copy", self.constants), self.problem.function)

    def build(self, made: Any) -> Callable[..., Any]:
        """A KernelBench class is built on the CPU under the problem's seed, as its own evaluator does."""
        if self.problem.kind == "kernelbench":
            seed_everything(SEED)
            arguments = self._moved(self.module.get_init_inputs())
            seed_everything(SEED)
            made = made(*arguments).to(self.device, self._dtype)
        function: Callable[..., Any] = made
        return function

    def reference(self) -> Callable[..., Any]:
        return self.build(getattr(self.module, self.problem.function))

    def inputs(self, seed: int | None) -> tuple[Any, ...]:
        """With no seed, the case's own."""
        keywords = dict(self.case.arguments)
        if seed is not None and "seed" in keywords:
            keywords["seed"] = seed
        seed_everything(SEED if seed is None else seed)
        with poisoned_memory():
            if self.problem.kind == "gpumode":
                return (self.module.generate_input(**keywords),)
            try:
                with self.device:  # Several GiB take seconds on the CPU, and milliseconds on a GPU.
                    return self._moved(self._generate(keywords))
            except (RuntimeError, TypeError) as error:
                if self.device.type == "cpu" or isinstance(error, torch.OutOfMemoryError):
                    raise
                return self._moved(self._generate(keywords))

    def input_bytes(self) -> int:
        """Without making them. 0 where that cannot be told."""
        if self.problem.kind != "kernelbench":
            return 0
        try:
            with torch.device("meta"):
                return sum(each.nbytes for each in self.module.get_inputs() if isinstance(each, torch.Tensor))
        except Exception:
            return 0

    def _generate(self, keywords: dict[str, Any]) -> Any:
        if self.problem.inputs is not None:
            described = parse_inputs(self.problem.inputs, keywords)
            return [_random(*each) if isinstance(each, tuple) else each for each in described]
        make = next(getattr(self.module, name) for name in INPUT_FUNCTIONS if hasattr(self.module, name))
        wanted = inspect.signature(make).parameters
        if "seed" in wanted:
            keywords = {"seed": torch.initial_seed()} | keywords
        takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        return make(**{name: value for name, value in keywords.items() if takes_all or name in wanted})

    def _moved(self, values: Any) -> tuple[Any, ...]:
        values = values if isinstance(values, (tuple, list)) else [values]
        return tuple(self._placed(value) if isinstance(value, torch.Tensor) else value for value in values)

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self._dtype if tensor.is_floating_point() else None)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch._C._cuda_synchronize()

    def release_memory(self) -> None:
        """Several processes share the card, so none may sit on much that it is not using."""
        if self.device.type == "cuda":
            spare = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if spare > _LARGE_SHARE * torch.cuda.get_device_properties(0).total_memory:
                torch.cuda.empty_cache()

    @contextmanager
    def blaming_the_problem(self) -> Iterator[None]:
        try:
            yield
        except (InputError, UnavailableError):
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise self.too_large() from error
            self.require_device(error)
            kind = UnavailableError if lacks_package(error) else InputError
            raise kind(f"{self.title} cannot run: {describe(error, self.sources)}.") from error

    def require_device(self, error: BaseException) -> None:
        """Raises `UnavailableError` if it is the CPU device that an error is due to."""
        if self.device.type == "cpu" and wants_gpu(error, self.text):
            raise UnavailableError(
                f"The CPU device cannot run this: {describe(error, self.sources)}. Use a GPU."
            ) from error

    def too_large(self) -> MemoryShortError:
        return MemoryShortError(
            f"The device has too little free memory for {self.problem.name}. Choose smaller --shapes."
        )

    def is_crowded_out(self, error: BaseException) -> bool:
        """It ran out of GPU memory, though it had asked for no more than its share."""
        if not isinstance(error, torch.OutOfMemoryError) or self.device.type == "cpu":
            return False
        asked = re.search(r"allocate (?:more than )?([\d.]+) ?([GE])i?B", str(error))
        asked_bytes = float(asked[1]) * 2 ** (30 if asked[2] == "G" else 60) if asked else 0
        wanted = torch.cuda.memory_allocated() + asked_bytes
        return bool(wanted < _FAIR_SHARE * torch.cuda.get_device_properties(0).total_memory)


def _random(kind: str, sizes: tuple[int, ...]) -> Any:
    dtype = getattr(torch, kind)
    if dtype.is_floating_point:
        return torch.randn(sizes, dtype=dtype)
    return torch.randint(0, 2 if kind == "bool" else 100, sizes, dtype=dtype)
