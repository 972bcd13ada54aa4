"""Makes Triton's autotuner take each of its configurations in turn, since any may win on another card or day."""

import importlib
import traceback
from collections.abc import Callable
from typing import Any

_UNLAUNCHABLE = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
"""The errors for which the autotuner itself passes over a configuration."""


class Configurations:
    def __init__(self) -> None:
        self.turn: int | None = None
        """If set, each autotuned kernel takes its configuration of that number, if it has one that can launch."""
        self.count = 0
        """The most that a kernel had in this call."""

    def hook(self) -> None:
        kind = importlib.import_module("triton.runtime.autotuner").Autotuner
        launch = kind.run

        def run(tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
            self.count = max(self.count, len(tuner.configs))
            if self.turn is None or len(tuner.configs) < 2:
                return launch(tuner, *arguments, **keywords)
            tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
            chosen = list(tuner.prune_configs(keywords))[self.turn : self.turn + 1]
            return self._force(tuner, chosen, lambda: launch(tuner, *arguments, **keywords))

        kind.run = run

    def _force(self, tuner: Any, chosen: list[Any], launch: Callable[[], Any]) -> Any:
        """With one configuration, the autotuner neither measures nor touches its cache."""
        usual = tuner.configs
        for configuration in chosen:
            tuner.configs = [configuration]
            try:
                return launch()
            except Exception as error:
                if not _cannot_launch(error):
                    raise
            finally:
                tuner.configs = usual
        return launch()


def _cannot_launch(error: BaseException) -> bool:
    """In the interpreter, `tl.static_assert` is a plain assertion."""
    frames = traceback.extract_tb(error.__traceback__)
    if type(error).__name__ in _UNLAUNCHABLE or (frames and frames[-1].name.endswith("static_assert")):
        return True
    return error.__cause__ is not None and _cannot_launch(error.__cause__)
