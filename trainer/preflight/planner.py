"""Choosing every `auto` key: the fastest exact plan, a lossy one only if none fits, and a full trace to confirm it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from trainer.memory.settings import Settings
from trainer.preflight.allowances import Need
from trainer.preflight.disk import disk_needs
from trainer.preflight.levers import compiling_pays, levers_for, pinned
from trainer.preflight.plan import PHASES, Plan
from trainer.preflight.search import Candidate, Search
from trainer.preflight.target import Target
from trainer.preflight.timing import seconds
from trainer.preflight.traces import Traces
from trainer.preflight.usage import Usage
from trainer.preflight.workload import Workload

_CONFIRMATIONS = 4


def make_plan(work: Workload, target: Target, confirm_misfit: bool = True) -> Plan:
    """If nothing fits, the plan that comes nearest. Without `confirm_misfit`, that one's figures are estimates."""
    return _Planner(work, target).plan(confirm_misfit)


def untraced_plan(work: Workload, target: Target) -> Plan:
    """The recipe's own keys and the first choice for the rest, for a model so small that anything fits."""
    settings = levers_for(work, target).first
    if settings.precompute_modulation:
        census = Traces(work, cuda=False).census(settings)
        settings = settings.but(precompute_modulation=census.can_precompute)
    return Plan(work, target, settings)


def class_image_settings(settings: Settings, blocks: int) -> Settings:
    """Each process draws its own class images, so a base that has to be sharded is streamed for them."""
    if not settings.shard:
        return settings.but(compile=False)
    source = "disk" if settings.quantize == "none" else "ram"
    return settings.but(shard=False, streamed_blocks=blocks, stream_from=source)


class _Planner:
    def __init__(self, work: Workload, target: Target) -> None:
        self._work, self._target, self._levers = work, target, levers_for(work, target)
        self._traces = Traces(work, cuda=not target.card.is_cpu)
        self._search = Search(self._traces, self._levers, target)
        self._drop_caches_that_overfill_the_disk()

    def plan(self, confirm_misfit: bool) -> Plan:
        nearest: list[Candidate] = []
        tiers = self._levers.combinations(self._levers.first, "master_weights", "quantize")
        for numerics in tiers:
            variants, target = self._variants(numerics), self._target
            if numerics != tiers[-1] and min(map(self._search.floor, variants)) > target.budget:
                continue
            for _ in range(_CONFIRMATIONS):
                candidate = self._search.best(variants, target)
                if candidate.excess(self._target) > self._target.budget // 20:
                    break
                plan = self._confirmed(candidate)
                if plan.fits:
                    return plan
                if candidate.excess(target):
                    break
                # The estimate was short. Ask again for a plan with that much more to spare.
                device = max(need.device_bytes for need in plan.phases.values()) - candidate.device_bytes
                host = max(need.host_bytes for need in plan.phases.values()) - candidate.host_bytes
                target = replace(
                    target, budget=self._target.budget - max(device, 0), ram=self._target.ram - max(host, 0)
                )
            nearest.append(candidate)
        candidate = min(nearest, key=lambda each: each.excess(self._target))
        if confirm_misfit:
            return self._confirmed(candidate)
        estimated = Need(Usage(max(candidate.device_bytes, self._target.budget + 1)), {}, candidate.host_bytes)
        return Plan(self._work, self._target, candidate.settings, {"train": estimated})

    def _variants(self, numerics: Settings) -> list[Settings]:
        """The choices that change what is loaded, each with its settings for the phases before training."""
        variants = []
        for settings in self._levers.combinations(numerics, "shard", "step_in_backward", "compact_weights"):
            text = self._levers.combinations(settings, "stream_text_encoder", "text_batch")
            for with_text in self._unless_live(text, settings.cache_text, self._text_usage):
                vae = self._levers.combinations(with_text, "vae_tiling", "vae_on_cpu", "encode_batch")
                variants += self._unless_live(vae, settings.cache_latents, self._vae_usage)
        return variants

    def _unless_live(self, options: list[Settings], cached: bool, usage: Callable[[Settings], Usage]) -> list[Settings]:
        """An encoder that stays loaded competes with the denoiser, so its leaner options stay in the search."""
        first = self._first_that_fits(options, usage)
        rest = [] if cached else options[options.index(first) + 1 :]
        return [first, *(each for each in rest if each.vae_tiling == first.vae_tiling)]

    def _first_that_fits(self, options: Sequence[Settings], usage: Callable[[Settings], Usage]) -> Settings:
        fitting = (each for each in options[:-1] if self._search.need(usage(each), each).fits(self._target))
        return next(fitting, options[-1])

    def _text_usage(self, settings: Settings) -> Usage:
        work = self._work
        encoders = list(work.family.encoders) if work.missing_priors else work.frozen_encoders * settings.cache_text
        return self._traces.encode_text(settings, encoders)

    def _vae_usage(self, settings: Settings) -> Usage:
        usage = self._traces.encode_images(settings) if settings.cache_latents else Usage()
        if self._work.missing_priors:
            return usage.then(self._traces.decode(settings, self._work.class_images, for_training=True))
        return usage

    def _class_denoising(self, settings: Settings) -> Usage:
        blocks = len(self._traces.census(settings).blocks)
        return self._traces.denoise(class_image_settings(settings, blocks), self._work.class_images)

    def _with_best_sampling(self, candidate: Candidate) -> Settings:
        def usage(settings: Settings) -> Usage:
            added = self._search.sampling(settings) if self._work.sample_count else Usage()
            sampled = replace(added, tensor_bytes=added.tensor_bytes + candidate.loaded_bytes)
            return sampled.then(self._class_denoising(settings)) if self._work.missing_priors else sampled

        return self._first_that_fits(
            self._levers.combinations(candidate.settings, "tile_samples", "sample_batch"), usage
        )

    def _confirmed(self, candidate: Candidate) -> Plan:
        if "compile" not in pinned(self._work) and compiling_pays(
            self._work, self._target, candidate.settings, candidate.seconds
        ):
            candidate = replace(candidate, settings=candidate.settings.but(compile=True))
        plan = self._traced(self._with_best_sampling(candidate), candidate.seconds)
        if plan.shortfall and plan.shortfall.phase == "sample" and plan.settings != candidate.settings:
            return self._traced(candidate.settings, candidate.seconds)
        return plan

    def _traced(self, settings: Settings, step_seconds: float) -> Plan:
        work, traces, card = self._work, self._traces, self._target.card
        if not settings.streamed_blocks:
            settings = settings.but(stream_from=self._levers.options["stream_from"][0])
        usages = traces.training(settings)
        repeats = {"load": 1.0, "sample": work.sample_count / settings.sample_batch * work.samples.steps}
        repeats["sample"] *= work.recipe.train.steps // work.recipe.samples.every + 1
        if work.missing_priors:
            decoding = traces.decode(settings, work.class_images, for_training=True)
            usages["class_images"] = (
                self._class_denoising(settings).then(_idle(decoding)).then(_idle(self._text_usage(settings)))
            )
            repeats["class_images"] = (
                work.missing_priors / settings.sample_batch * work.class_images.steps / work.processes
            )
        if settings.cache_text and work.frozen_encoders:
            usages["encode_text"] = traces.encode_text(settings, work.frozen_encoders)
            repeats["encode_text"] = work.captions / settings.text_batch / work.processes
        if settings.cache_latents:
            usages["encode_images"] = traces.encode_images(settings)
            repeats["encode_images"] = work.pictures / settings.encode_batch / work.processes
        phases = {
            name: self._search.need(usages[name], settings, name == "train" and self._search.autocasts(settings))
            for name in PHASES
            if name in usages
        }
        if settings.cuda_graphs:  # the graphs' pool keeps a pass's activations for good
            pool = usages["train"].tensor_bytes - usages["load"].tensor_bytes
            for name in phases.keys() & {"train", "sample", "save"}:
                phases[name].allowances["graph pool"] = pool
        around = sum(
            seconds(usage.work, card, settings.precision) * repeats.get(name, 0) for name, usage in usages.items()
        )
        census, notes = traces.census(settings), list(self._levers.notes)
        if pinned(work).get("precompute_modulation") and not settings.precompute_modulation:
            notes.append("memory.precompute_modulation is off: it needs modulation layers that training cannot change.")
        total = around + step_seconds * work.recipe.train.steps
        disk = disk_needs(work, settings, self._search.estimator(settings))
        return Plan(work, self._target, settings, phases, len(census.blocks), step_seconds, total, disk, notes)

    def _drop_caches_that_overfill_the_disk(self) -> None:
        free, levers = self._target.free_disk, self._levers
        for key, name in (("cache_text", "text cache"), ("cache_latents", "latent cache")):
            if free is not None and key not in pinned(self._work) and levers.options[key] == [True]:
                needed = disk_needs(self._work, levers.first, None)
                if sum(needed.values()) > free and needed[name] > free / 2:
                    levers.options[key] = [False]
                    levers.notes.append(f"The {name} is off: the disk has no room for it.")


def _idle(usage: Usage) -> Usage:
    """For a stage that is brief beside the denoising steps by which its phase is timed."""
    return replace(usage, work=Usage().work)
