"""The few changes that the project's own code needs on the stand-in. Each function takes the module that it changes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cuda_standin import runtime
from cuda_standin.memory import on_device, on_host
from cuda_standin.values import computes_values, without_values

_LONGEST_ATTENTION_CHECK = 600
_MOST_SAMPLE_ROWS = 67
_LONG_EXAMPLE, _SHORTENED_EXAMPLE = 1024, 8


def compute_row_kernels(compiled: Any) -> None:
    """A compiled kernel would compute nothing here, so with values the CPU runs the function that it is made from."""
    launch = compiled.TokenwiseKernel.launch

    def launch_or_compute(kernel: Any, *arguments: Any) -> Any:
        if not (arguments[0].is_cuda and computes_values()):
            return launch(kernel, *arguments)
        runtime.launches.value += 1
        with without_values():
            return on_device(kernel.function(*on_host(arguments)))

    compiled.TokenwiseKernel.launch = launch_or_compute


def adapt_fusion_checks(fusion: Any) -> None:
    """The samples are large so that the compiler tunes for a realistic size, and with values nothing is tuned.

    A kernel takes no time here, so rival fusions are ranked by their launches, which every run counts alike.
    """

    def launches_of(run: Callable[[], object], _: object) -> float:
        before = runtime.launches.value
        run()
        return float(runtime.launches.value - before)

    fusion.seconds_of = launches_of
    sample_token_count = fusion.sample_token_count
    fusion.sample_token_count = lambda device: min(sample_token_count(device), _MOST_SAMPLE_ROWS)


def shorten_attention_check(kernel: Any) -> None:
    """The CPU's time and memory for the definition of attention grow with the square of the length."""
    run = kernel.KernelCheck.run

    def run_shortened(check: Any, attention: Any) -> None:
        run(replace(check, longest=min(check.longest, _LONGEST_ATTENTION_CHECK)), attention)

    kernel.KernelCheck.run = run_shortened


def shorten_speed_job(jobs: Any) -> None:
    """The doctor's speed job would take a CPU hours. It keeps its model, so that its memory can still be checked."""
    write_inputs = jobs._write_inputs

    def write_shortened(folder: Any, shape: Any, lengths: tuple[int, ...]) -> None:
        write_inputs(folder, shape, tuple(_SHORTENED_EXAMPLE if own > _LONG_EXAMPLE else own for own in lengths))

    jobs._write_inputs = write_shortened


def pretend_device_file(local_gpus: Any) -> None:
    """The command line asks torch for GPUs only if a driver's device file exists."""
    local_gpus._DEVICES = ("/dev/null",)
