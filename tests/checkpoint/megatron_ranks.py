"""Real megatron-core ranks on gloo, which load checkpoints and compute logits."""

import dataclasses

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.megatron import megatron_on_cpu


def build(args, chunk):
    """A chunk of the model that Megatron-LM would build from these arguments."""
    from megatron.core import parallel_state as groups
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    fields = {field.name for field in dataclasses.fields(TransformerConfig)}
    values = {key: value for key, value in vars(args).items() if key in fields}
    values |= {"num_moe_experts": args.num_experts, "pipeline_dtype": args.params_dtype}
    if args.swiglu:
        values |= {"gated_linear_unit": True, "activation_func": F.silu}
    config = TransformerConfig(**values, use_cpu_initialization=True)
    stage = chunk if args.virtual_pipeline_model_parallel_size else None
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, args.normalization, vp_stage=stage),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=groups.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=groups.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        parallel_output=False,
        vp_stage=stage,
    ).eval()


def load_both_formats(folder):
    """This rank's chunks. Megatron's own resharding of `torch_dist` must give our rank file."""
    from megatron.core import dist_checkpointing
    from megatron.core import parallel_state as groups

    args = dist_checkpointing.load_common_state_dict(str(folder / "dist/release"))["args"]
    stages, chunks = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
    groups.destroy_model_parallel()
    groups.initialize_model_parallel(
        args.tensor_model_parallel_size,
        stages,
        chunks,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
    )
    models = {f"model{n}" if chunks else "model": build(args, n) for n in range(chunks or 1)}
    wanted = {key: model.sharded_state_dict() for key, model in models.items()}
    loaded = dist_checkpointing.load(wanted, str(folder / "dist/release"), strict="raise_all")

    name = f"mp_rank_{groups.get_tensor_model_parallel_rank():02d}"
    name += f"_{groups.get_pipeline_model_parallel_rank():03d}" * (stages > 1)
    name += f"_{groups.get_expert_model_parallel_rank():03d}" * (
        args.expert_model_parallel_size > 1
    )
    saved = torch.load(folder / "torch/release" / name / "model_optim_rng.pt", weights_only=False)
    for key, model in models.items():
        model.load_state_dict(loaded[key], strict=True)
        torch.testing.assert_close(saved[key], dict(model.state_dict()), rtol=0, atol=0)
        model.load_state_dict(saved[key], strict=True)
    return list(models.values())


def pipelined_logits(chunks, ids):
    """On the last stage."""
    from megatron.core import parallel_state as groups

    hidden = torch.empty(ids.shape[1], 1, chunks[0].config.hidden_size)
    for model in chunks:
        model.config.bf16 = model.config.moe_grouped_gemm  # GroupedMLP only asserts it.
        if not model.pre_process:
            dist.recv(hidden, groups.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        out = model(ids, torch.arange(ids.shape[1])[None], None)
        if model.post_process:
            return out
        dist.send(out.contiguous(), groups.get_pipeline_model_parallel_next_rank())
    return None


def worker(rank, world, root, ids):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=world)
    with megatron_on_cpu(), torch.no_grad():
        for folder in sorted(root.glob("case-*")):
            logits = pipelined_logits(load_both_formats(folder), ids)
            if logits is not None:
                torch.save(logits, folder / f"logits-{rank}.pt")
    dist.destroy_process_group()


def run_megatron(root, world, ids):
    with megatron_on_cpu():
        torch.multiprocessing.start_processes(
            worker, (world, root, ids), world, start_method="spawn"
        )
