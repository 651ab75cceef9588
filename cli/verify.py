"""`prefixattn verify`: random trials of every back end on this machine."""

import argparse
import shlex
import time

import torch

from prefixattn.ops import backends
from prefixattn.ops.checks import limits
from prefixattn.replay import SHAPES, model_shape

from .trials import (
    BATCHES_PER_FORMAT,
    FEATURES,
    MismatchError,
    check_equal,
    describe_trial,
    draw_trial,
    run_trial,
    trial_features,
)

LONGEST = {"cuda": 12_000, "cpu": 1_500}  # keys; enough for many segments, and quick for the reference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", help=f"keep to the heads of {', '.join(SHAPES)}, or a Hugging Face name or folder")
    add("--backend", choices=backends.BACKENDS, help="check this one alone")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    add("--seed", type=int, default=0, help="of the first trial; the others count up from it (default: 0)")
    add("--trials", type=int, default=200, help="at most this many (default: 200)")
    add("--seconds", type=float, default=60, help="start no trial after this long, compiling aside (default: 60)")


def _device(name: str) -> torch.device:
    present = ["cpu", *["cuda"] * torch.cuda.is_available(), *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name not in present:
        raise ValueError(f"--device must be one of this machine's: {', '.join(present)}; got {name!r}")
    return torch.empty(0, device=name).device


def run(args: argparse.Namespace) -> int:
    device, heads = _device(args.device), None
    if args.trials < 1:
        raise ValueError(f"--trials must be at least 1, got {args.trials}")
    if args.model:
        shape = model_shape(args.model)
        heads = shape.q_heads, shape.kv_heads, shape.head_dim
        limits.check_heads("the model's queries", shape.q_heads, "its keys", shape.kv_heads)
        limits.check_dim("--model", shape.head_dim)
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    chosen = []
    for backend in [args.backend] if args.backend else backends.BACKENDS:
        reason = backends.why_not(backend, device)
        if backend == "hopper" and not reason:
            reason = backends.why_not_hopper(device, torch.bfloat16, 128, 16)
        if reason:
            print(f"{backend}: not checked, {reason}")
        else:
            chosen.append(backend)

    passed = _run_trials(args, chosen, device, heads)
    if passed is None:
        return 1
    if not passed:
        raise ValueError("no trial suited the chosen back end, so nothing was checked")
    for backend in chosen:
        _print_coverage(backend, passed.get(backend, []))
    return 0


def _run_trials(
    args: argparse.Namespace, chosen: list[str], device: torch.device, heads: tuple[int, int, int] | None
) -> dict[str, list[set[str]]] | None:
    """For each back end, the features of each trial that it passed. None after a failure."""
    passed: dict[str, list[set[str]]] = {}
    seconds = 0.0
    for seed in range(args.seed, args.seed + args.trials * bool(chosen)):
        started = time.monotonic()
        inputs = draw_trial(seed, device, LONGEST[device.type], heads, backends.has_fp8(device))
        if compiles := seed == args.seed or seed % BATCHES_PER_FORMAT == 0:
            print(f"seed {seed}: {describe_trial(inputs)}", flush=True)
        results = {}
        try:
            for backend in chosen:
                if result := run_trial(inputs, backend, seed):
                    results[backend] = result
            if {"hopper", "triton"} <= results.keys():
                backend = "hopper and triton"
                check_equal("one kernel against the other", results["hopper"], results["triton"])
        except MismatchError as error:
            command = ["prefixattn", "verify", f"--seed={seed}", "--trials=1", f"--device={args.device}"]
            command += [f"--model={args.model}"] * bool(args.model) + [f"--backend={args.backend}"] * bool(args.backend)
            print(f"FAILED on {backend}: {error}\nReproduce with: {shlex.join(command)}")
            return None
        for backend in results:
            passed.setdefault(backend, []).append(trial_features(inputs))
        seconds += 0 if compiles else time.monotonic() - started
        if seconds >= args.seconds:
            break
    return passed


def _print_coverage(backend: str, trials: list[set[str]]) -> None:
    print(f"{backend}: {len(trials)} trials matched the reference, and kept their bits between hit and miss")
    seen = set().union(*trials)
    covered, missed = ([name for name in FEATURES if (name in seen) == wanted] for wanted in (True, False))
    print(f"  covered: {', '.join(covered) or 'nothing'}" + f"\n  not covered: {', '.join(missed)}" * bool(missed))
