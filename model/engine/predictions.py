"""Turns a step's hidden states into each job's new tokens. This is where a step waits for the device, once."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..llama import Llama
from .job import Job
from .runner import MAX_LOGIT_ROWS, Chunk


class _Row(NamedTuple):
    """A hidden state that predicts a token."""

    job: Job
    nth: int  # of the job's new tokens


def accept_tokens(model: Llama, chunks: dict[Job, Chunk], hidden: Tensor) -> set[Job]:
    """`hidden` is what `Runner.run` returned. Returns the jobs whose numbers are not finite."""
    rows = [_Row(job, len(job.new) + nth) for job, chunk in chunks.items() for nth in range(chunk.logit_rows)]
    parts = []
    kept: dict[_Row, Tensor] = {}
    for start in range(0, len(rows), MAX_LOGIT_ROWS):
        block = rows[start : start + MAX_LOGIT_ROWS]
        logits = model.logits(hidden[start : start + len(block)])
        parts.append(_predict(model, logits, block))
        if wanted := [number for number, row in enumerate(block) if row.job.keep_logits]:
            on_host = logits[_to_device(wanted, logits)].to("cpu", non_blocking=True)
            kept |= {block[number]: each for number, each in zip(wanted, on_host)}
    # A key or value that is not finite spoils every later row, so the last one tells for a chunk with no logits.
    silent = [job for job, chunk in chunks.items() if not chunk.logit_rows]
    if silent:
        parts.append(hidden[len(rows) :].isfinite().all(1, keepdim=True).double().expand(-1, 3))
    outcomes = torch.cat(parts).tolist()
    failed = {job for job, (is_finite, *_) in zip(silent, outcomes[len(rows) :]) if not is_finite}
    for row, (token, logprob, tempered_logprob) in zip(rows, outcomes):
        if math.isnan(logprob):
            failed.add(row.job)
        if row.job not in failed:
            # A view would hold other requests' rows too, and on a GPU's host in pinned memory.
            row.job.accept(int(token), logprob, tempered_logprob, kept[row].clone() if row in kept else None)
    return failed


def _predict(model: Llama, logits: Tensor, rows: Sequence[_Row]) -> Tensor:
    """float64 `[rows, 3]`: a token, its log-probability, and that after the temperature."""
    groups: dict[Any, list[int]] = {}
    for number, row in enumerate(rows):
        groups.setdefault((row.job.sampling, row.job.given is None), []).append(number)
    if len(groups) == 1:
        return _predict_alike(model, logits, rows)
    parts = [
        _predict_alike(model, logits[_to_device(each, logits)], [rows[number] for number in each])
        for each in groups.values()
    ]
    return torch.cat(parts)[_to_device([number for each in groups.values() for number in each], logits).argsort()]


def _predict_alike(model: Llama, logits: Tensor, rows: Sequence[_Row]) -> Tensor:
    """For rows with the same settings."""
    sampling = rows[0].job.sampling
    if rows[0].job.given is None:
        tokens = sampling.pick(logits, [job.draws[nth] for job, nth in rows if job.draws], model.backend)
    else:
        tokens = _to_device([int(job.tokens[len(job.prompt) + nth]) for job, nth in rows], logits)
    plain = model.logprobs(logits, tokens)
    tempered = plain if sampling.temperature in (0, 1) else model.logprobs(logits, tokens, sampling.temperature)
    return torch.stack([tokens.double(), plain.double(), tempered.double()], 1)


def _to_device(numbers: list[int], like: Tensor) -> Tensor:
    return torch.tensor(numbers, device="cpu").to(like.device, non_blocking=True)
