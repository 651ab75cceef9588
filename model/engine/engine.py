"""Generation and scoring through a prefix cache, where a hit returns the same bits as a miss."""

import functools
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from prefixattn.cache import CachePolicy, ExplicitPrefix, Lease, Stats, Usage
from prefixattn.counts import cdiv, check_count
from prefixattn.ops.backends import resolve

from ..checkpoint import Checkpoint
from ..config import LlamaConfig
from ..llama import Llama
from ..prompts import ChatOptions, Codec, Prompt
from ..weights import EMBEDDING, HEAD
from . import training
from .batch import RunningBatch
from .intake import Intake, Options, as_list, spread
from .job import Job
from .placement import Device, choose_device, default_cache_tokens
from .request import Request
from .results import NotFiniteError, OnProgress, Result, Score, make_result, make_score
from .runner import Runner
from .sampling import Sampling

Tenants = str | Sequence[str | None] | None

_PER_PROMPT = "temperature", "top_k", "top_p", "seed"  # `generate` takes a list of these


class Engine:
    """A model with its KV pool and prefix cache. Requests from all threads run in one batch.

    cache_tokens: the size of the pool, rounded up to whole pages.
    policy: lifetimes, the minimum cacheable length, explicit-only mode and the hit-rate alert.
    max_step_tokens: the most fresh tokens in one step, and so the longest chunk of a prompt.
    cuda_graphs: whether a GPU runs steps of up to 256 tokens under CUDA graphs.
    """

    def __init__(
        self,
        model: Llama,
        tokenizer: Any = None,
        end_tokens: Collection[int] = (),
        *,
        cache_tokens: int | None = None,
        policy: CachePolicy | None = None,
        page_size: int = 16,
        max_step_tokens: int | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        on_gpu = model.device.type == "cuda"
        max_step_tokens = (8192 if on_gpu else 512) if max_step_tokens is None else max_step_tokens
        check_count("max_step_tokens", max_step_tokens, 1)
        cache_tokens = default_cache_tokens(model, max_step_tokens) if cache_tokens is None else cache_tokens
        check_count("cache_tokens", cache_tokens, 1)
        check_count("page_size", page_size, 1)
        pages = cdiv(cache_tokens, page_size)
        self.model, self.tokenizer, self.end_tokens = model, tokenizer, frozenset(end_tokens)
        self.cache_tokens, self.runner = pages * page_size, Runner(model, pages, page_size)
        self._batch = RunningBatch(self.runner, pages, policy, max_step_tokens)
        self.cache, self.max_step_tokens, context = (
            self._batch.cache,
            max_step_tokens,
            model.config.max_position_embeddings,
        )
        self._codec = Codec(tokenizer, model.config.vocab_size, context)
        self._intake = Intake(self._codec, self.cache, context, self.cache_tokens, has_text=tokenizer is not None)
        backend = resolve(model.backend, model.device)
        if backend == "cpu" or (on_gpu and backend == "triton"):
            self.runner.warm_up(max_step_tokens)
            if on_gpu and cuda_graphs:
                self.runner.capture_graphs()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("an engine cannot be copied or pickled: make another from a copy of engine.model")

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        device: Device = None,
        dtype: torch.dtype | None = None,
        cache_tokens: int | None = None,
        *,
        backend: str = "auto",
        **options: Any,
    ) -> "Engine":
        """By default on the GPU if there is one, in the checkpoint's dtype. `options` go to the constructor."""
        device = choose_device(device, backend)
        checkpoint = Checkpoint(name_or_folder)
        weights = checkpoint.weights()
        stored = next((weights[name].dtype for name in (EMBEDDING, HEAD) if name in weights), torch.bfloat16)
        model = Llama(checkpoint.config, device, dtype or stored, backend)
        model.load_weights(model.store.accept(weights))
        tokenizer = checkpoint.tokenizer()
        return cls(model, tokenizer, checkpoint.end_tokens(tokenizer), cache_tokens=cache_tokens, **options)

    @classmethod
    def from_config(
        cls,
        config: LlamaConfig,
        device: Device = None,
        dtype: torch.dtype | None = None,
        cache_tokens: int | None = None,
        *,
        backend: str = "auto",
        seed: int = 0,
        **options: Any,
    ) -> "Engine":
        """With random weights, in bfloat16 by default, and with no tokenizer: for benchmarks and tests."""
        model = Llama(config, choose_device(device, backend), dtype or torch.bfloat16, backend)
        model.randomize(seed)
        return cls(model, cache_tokens=cache_tokens, **options)

    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        tenant: str | None = None,
        return_logits: bool = False,
        *,
        progress: OnProgress = None,
        **options: Any,
    ) -> Any:
        """Put a prompt in the running batch, and return its `Request` at once. With `n`, return a list of that many.

        A prompt is text, token ids, or chat messages. `options` are the fields of `intake.Options`.
        """
        result_of = self._result_maker()
        jobs = self._intake.generation("prompt", prompt, max_new_tokens, tenant, return_logits, self._options(options))
        requests = [Request(self._batch, job, result_of, progress) for job in jobs]
        self._batch.scheduler.submit(jobs)
        return requests[0] if options.get("n") is None else requests

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int | Sequence[int] = 64,
        tenant: Tenants = None,
        return_logits: bool = False,
        *,
        progress: OnProgress = None,
        **options: Any,
    ) -> list[Result]:
        """`submit` each prompt, and wait for the results. With `n`, each prompt has that many in a row.

        `max_new_tokens`, `tenant`, `temperature`, `top_k`, `top_p` and `seed` are one value, or a list with one for
        each prompt. `progress` is called after every step.
        """
        result_of, prompts = self._result_maker(), as_list("prompts", prompts)
        limits, tenants = spread("max_new_tokens", max_new_tokens, len(prompts)), spread("tenant", tenant, len(prompts))
        varying = {name: spread(name, options[name], len(prompts)) for name in _PER_PROMPT if name in options}
        jobs = []
        for index, prompt in enumerate(prompts):
            own = self._options(options | {name: values[index] for name, values in varying.items()})
            jobs += self._intake.generation(
                f"prompts[{index}]", prompt, limits[index], tenants[index], return_logits, own
            )
        return self._run(jobs, progress, result_of)

    def score(
        self,
        prompts: Sequence[Prompt],
        continuations: Sequence[Prompt],
        tenant: Tenants = None,
        *,
        temperature: float = 1.0,
        progress: OnProgress = None,
        **chat: Any,
    ) -> list[Score]:
        """The log-probability of each token of each continuation, with the bits that generating it gives."""
        pairs = self._intake.pairs(prompts, continuations, ChatOptions(**chat))
        jobs = [
            self._intake.scoring(f"prompts[{index}]", *pair, owner, temperature)
            for index, (pair, owner) in enumerate(zip(pairs, spread("tenant", tenant, len(pairs))))
        ]
        return self._run(jobs, progress, make_score)

    def logprobs(
        self, prompts: Sequence[Prompt], continuations: Sequence[Prompt], temperature: float = 1.0, **chat: Any
    ) -> list[Tensor]:
        """The bits of `score`'s `tempered_logprobs`, on the model's device and with gradients for `parameters`."""
        pairs = self._intake.pairs(prompts, continuations, ChatOptions(**chat))
        self._batch.turn(lambda: None)  # refuses a call from inside a step, whose recording would swallow its launches
        return training.logprobs(self.model, pairs, Sampling(temperature).temperature or 1.0)

    def parameters(self) -> Iterator[Parameter]:
        """For an optimizer. They are the memory that the engine runs on."""
        return iter(self.model.parameters.values())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Under their names in a checkpoint."""
        return iter(self.model.parameters.items())

    def encode(self, prompt: Prompt, **chat: Any) -> list[int]:
        """The token ids that `generate` would make of a prompt."""
        return self._codec.encode("prompt", prompt, ChatOptions(**chat)).tolist()

    def create_prefix(
        self,
        name: str,
        prefix: Prompt,
        tenant: str | None = None,
        *,
        ttl: float | None = None,
        progress: OnProgress = None,
        **chat: Any,
    ) -> Usage:
        """Compute a prefix and keep it from eviction, for `ttl` seconds or until it is deleted.

        Chat messages get no generation prompt, so that more messages can follow them.
        """

        def acquire(job: Job) -> Lease:
            return self.cache.acquire_prefix(name, job.prompt, tenant=tenant, ttl=ttl)

        job = Job(self._codec.encode("prefix", prefix, ChatOptions(**chat), closes=False), tenant, 0, acquire)
        return self._run([job], progress, make_score)[0].usage

    def refresh_prefix(self, name: str, tenant: str | None = None, *, ttl: float | None = None) -> ExplicitPrefix:
        """Start the prefix's lifetime again: `ttl` seconds, or as long as before."""
        return self._batch.turn(lambda: self.cache.refresh_prefix(name, tenant=tenant, ttl=ttl))

    def delete_prefix(self, name: str, tenant: str | None = None) -> None:
        self._batch.turn(lambda: self.cache.delete_prefix(name, tenant=tenant))

    def list_prefixes(self, tenant: str | None = None) -> list[ExplicitPrefix]:
        return self._batch.turn(lambda: self.cache.list_prefixes(tenant=tenant))

    def stats(self, tenant: str | None = None) -> Stats:
        """One tenant's running totals and recent hit rate."""
        return self._batch.stats(tenant)

    def drop_tenant(self, tenant: str | None) -> None:
        """Cancel a tenant's requests, remove its prefixes and statistics, and zero every page that holds its keys."""

        def drop() -> None:
            self._batch.scheduler.cancel(self._batch.scheduler.jobs_of(tenant))
            self.cache.drop_tenant(tenant, self.runner.zero_pages)

        self._batch.turn(drop)

    def load_weights(
        self, weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]], *, partial: bool = False
    ) -> None:
        """Replace all the weights, or if `partial` some, given under their checkpoint names. It empties the cache."""
        if isinstance(weights, str | os.PathLike):
            raise ValueError(f"weights must map names to tensors, as a state_dict() does, got the path {weights!r}")
        accepted = self.model.store.accept(dict(weights), partial)

        def load() -> None:
            self._batch.scheduler.forget_weights()
            self.model.load_weights(accepted)

        self._batch.turn(load)

    def weights_changed(self) -> None:
        """Fail the running requests of all engines on the model at once, and empty their caches."""
        self.model.version.advance()

    def _options(self, given: dict[str, Any]) -> Options:
        options = Options(**given)
        return replace(options, end_tokens=self.end_tokens) if options.end_tokens is None else options

    def _result_maker(self) -> Callable[[Job], Result]:
        no_logits = torch.empty(0, self.model.config.vocab_size, dtype=self.model.dtype, device="cpu")
        return functools.partial(make_result, no_logits=no_logits, started=time.perf_counter())

    def _run(self, jobs: list[Job], progress: OnProgress, outcome: Callable[[Job], Any]) -> list[Any]:
        self._batch.run(jobs, progress)
        results = [None if isinstance(job.outcome, NotFiniteError) else outcome(job) for job in jobs]
        if failed := [index for index, result in enumerate(results) if result is None]:
            cause = str(jobs[failed[0]].outcome).partition(": ")[2]
            raise NotFiniteError(f"the logits of prompts {failed} are not finite: {cause}", results)
        if outcome is make_score and any(job.is_cancelled for job in jobs):  # a score has no way to say so
            raise RuntimeError("the call was cancelled, because its tenant was dropped")
        return results
