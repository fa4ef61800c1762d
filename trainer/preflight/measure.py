"""The dry run on real tensors, watched by the real allocator."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from trainer.adapters.frozen import filled, small_values
from trainer.devices.device import Device, Peak
from trainer.devices.launch import host_device, own_device
from trainer.devices.process_group import ProcessGroup
from trainer.errors import BadInput
from trainer.models.synthetic import pooled_model
from trainer.preflight.planning.plan import Plan
from trainer.preflight.planning.planner import class_image_settings
from trainer.preflight.trace.dry_run import DryRun, DryTraining


def device_for(plan: Plan) -> Device:
    """One that is here, and of the kind that the plan is for."""
    for device in (own_device(), host_device()):
        if device.backend == plan.target.card.backend:
            device.activate()
            return device
    raise BadInput(f"There is no GPU here to measure a plan for the {plan.target.card.name} on.", "Add --card cpu.")


def measure(plan: Plan, device: Device) -> dict[str, Peak]:
    """Runs the plan's phases on the plain path, with random weights and blank data."""
    work, transport = plan.work.for_tracing, device.transport()
    model = pooled_model(work.family, work.stored_dtypes[work.family.denoiser])
    model = replace(model, training_adapter=filled(work.training_adapter, small_values))
    dry_run = DryRun(model, plan.settings, transport)
    with device.watch_allocator() as watch, ThreadPoolExecutor(1) as worker:
        if "class_images" in plan.phases:
            drawing = DryRun(model, class_image_settings(plan.settings, plan.blocks), transport)
            for encoder in work.family.encoders:
                with watch.phase("class_images"):
                    drawing.encode_text(encoder, work.text_options, {})
            with watch.phase("class_images"):
                drawing.denoise(drawing.load_for_sampling({}), work.class_images, work.text_options)
            with watch.phase("class_images"):
                drawing.decode(work.class_images, for_training=True)
        if "encode_text" in plan.phases:
            for encoder in work.frozen_encoders:
                with watch.phase("encode_text"):
                    dry_run.encode_text(encoder, work.text_options, work.start)
        if "encode_images" in plan.phases:
            with watch.phase("encode_images"):
                dry_run.encode_images(work.largest_encoded)
        with watch.phase("load"):
            training = DryTraining(work, dry_run, ProcessGroup(device), worker)
        for name, run in (("train", training.train), ("sample", training.sample), ("save", training.save)):
            if name in plan.phases:
                with watch.phase(name):
                    run()
    return watch.peaks
