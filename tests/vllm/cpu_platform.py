"""Lets vLLM's released wheel, which is built for CUDA, run its engine on the CPU.

The wheel has the Python of vLLM's CPU model runner, but not the small native operators with which
that runner gathers a step's inputs. The functions here stand in for them, for greedy sampling
without drafts. `requests` gives each sequence's row in the runner's state.
"""

import torch
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


def adapt_cpu_platform(patch):
    # On x86, vLLM would insist on a build of Triton for the CPU. Elsewhere its runner needs none.
    patch.setattr(CpuPlatform, "get_cpu_architecture", lambda *_: CpuArchEnum.OTHER)
    # The CPU's platform would ignore the back end that was asked for.
    patch.setattr(CpuPlatform, "get_attn_backend_cls", lambda _, chosen, **__: chosen.get_path())
    for name, operator in OPERATORS.items():
        patch.setattr(torch.ops._C, name, operator, raising=False)


def spans(requests, offsets):
    """Yields each sequence's row of the state, and its first token and its end in the step."""
    return zip(requests.tolist(), offsets.tolist(), offsets[1:].tolist(), strict=False)


def gather_table(table, out, requests, page_counts, padded):
    for row, request in zip(out, requests, strict=False):
        row[: page_counts[request]] = table[request, : page_counts[request]]


def find_slots(table, slots, requests, offsets, positions, page, enabled, nowhere):
    slots.fill_(nowhere)
    for request, first, end in spans(requests, offsets) if enabled else ():
        own = positions[first:end]
        slots[first:end] = table[request, own // page] * page + own % page


def take_prompts(tokens, upcoming, requests, offsets, history, prompt_lengths, computed):
    for request, first, end in spans(requests, offsets):
        if computed[request] < prompt_lengths[request]:
            tokens[first:end] = history[request, computed[request] :][: end - first]


def count_positions(requests, offsets, computed, positions, lengths):
    lengths.zero_()
    for sequence, (request, first, end) in enumerate(spans(requests, offsets)):
        positions[first:end] = computed[request] + torch.arange(end - first)
        lengths[sequence] = computed[request] + end - first


def take_sampled(tokens, requests, last_sampled, offsets, lengths, prompt_lengths, *drafts):
    for sequence, (request, _, end) in enumerate(spans(requests, offsets)):
        if lengths[sequence] > prompt_lengths[request]:
            tokens[end - 1] = last_sampled[request]
    return offsets[1 : len(requests) + 1].long() - 1


def record_step(requests, computed, last, bins, sampled, counts, rejected, offsets, history, total):
    for sequence, (request, first, end) in enumerate(spans(requests, offsets)):
        computed[request] += end - first
        if counts[sequence]:
            last[request] = history[request, total[request]] = sampled[sequence, 0]
            total[request] += 1


OPERATORS = {
    "init_cpu_memory_env": lambda nodes: None,
    "gather_block_table_cpu": gather_table,
    "compute_slot_mapping_cpu": find_slots,
    "prepare_prefill_inputs_cpu": take_prompts,
    "prepare_pos_seq_lens_cpu": count_positions,
    "combine_sampled_and_draft_tokens_cpu": take_sampled,
    "post_update_cpu": record_step,
    "gumbel_sample_cpu": lambda logits, *others: logits.argmax(-1),
}
