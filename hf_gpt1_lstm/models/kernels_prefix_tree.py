"""A padded batch as a tree of its prefixes, with attention and recurrence over that tree.

    the cat sat             the ─ cat ┬ sat
    the cat ran off    →              └ ran ─ off
    a dog                   a ─ dog

In a causal model a token's state depends only on its prefix, so these 12 positions need 7 states. Nodes are
numbered depth first. The reference implementation is `PaddedLayout`. B: rows, L: length, N: nodes, S: sequences.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from .kernels_ops import compute_attention
from .recurrent_layers import LayerFunction

# oneDNN compiles a kernel for each shape, so key counts are rounded up to a multiple of this.
KEY_COUNT_MULTIPLE = 32


@dataclass(frozen=True)
class PrefixTree:
    node_ids: np.ndarray  # (B, L), each token's node; 0 at padding
    flat_indices: np.ndarray  # (N,), the index of each node's first token in the flattened batch
    paths: np.ndarray  # (S, max length), each sequence's nodes in order, then -1
    batch_indices: np.ndarray  # (S,), each sequence's row


def build_prefix_tree(
    inputs: Tensor,  # (B, L) ids; their values are read only if `group_size > 1`
    token_mask: Tensor | None,  # (B, L), false at padding
    sequence_starts: Tensor | None,  # (B, L), true where a packed row starts another sequence
    position_ids: Tensor | None,
    group_size: int,  # prefixes are shared within each group of this many consecutive rows
) -> PrefixTree | None:
    """The tree, or None if it has no node or is the batch itself."""
    batch_size, length = inputs.shape[:2]
    indices = np.arange(batch_size * length) if token_mask is None else np.flatnonzero(token_mask.numpy(force=True))
    if len(indices) == 0:
        return None

    def gather(values: Tensor) -> np.ndarray:
        return values.expand(batch_size, length).flatten().numpy(force=True)[indices].astype(np.int64)

    keys = np.zeros_like(indices) if group_size == 1 else gather(inputs)
    if position_ids is not None:
        keys += gather(position_ids) << 32  # the same token at another position is another node
    is_first = np.diff(indices // length, prepend=-1) > 0
    if sequence_starts is not None:
        is_first |= gather(sequence_starts) > 0
    sequence_ids = is_first.cumsum() - 1
    depths = np.arange(len(indices)) - np.flatnonzero(is_first)[sequence_ids]
    batch_indices = indices[is_first] // length

    sequences = np.full((len(batch_indices), depths.max() + 1), -1)
    sequences[sequence_ids, depths] = keys
    paths = _assign_node_ids(sequences, np.arange(len(sequences)) if group_size == 1 else batch_indices // group_size)
    nodes, first_indices = np.unique(paths[sequence_ids, depths], return_index=True)
    if len(nodes) == batch_size * length and len(sequences) == batch_size:
        return None
    node_ids = np.zeros(batch_size * length, dtype=np.int64)
    node_ids[indices] = paths[sequence_ids, depths]
    return PrefixTree(node_ids.reshape(batch_size, length), indices[first_indices], paths, batch_indices)


def _assign_node_ids(sequences: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Give each distinct prefix of each group an id. The -1s that pad `sequences` are kept."""
    # Once sorted, a row shares its longest common prefix with the previous row.
    keys = np.column_stack([group_ids, sequences])
    order = np.lexsort(keys.T[::-1])
    keys = keys[order]
    is_token = keys[:, 1:] >= 0
    is_new = is_token.copy()
    is_new[1:] &= ~np.logical_and.accumulate(keys[1:] == keys[:-1], axis=1)[:, 1:]
    new_ids = np.where(is_new, is_new.cumsum().reshape(is_new.shape) - 1, -1)
    paths = np.empty_like(new_ids)
    paths[order] = np.where(is_token, np.maximum.accumulate(new_ids, axis=0), -1)
    return paths


class TreeAttention:
    """Each node attends to its ancestors and itself, in blocks that fit a CPU's cache, at a cost linear in N.

    With depth-first numbering, every earlier key that a block needs is an ancestor of its first node.
    """

    def __init__(self, tree: PrefixTree, query_count: int) -> None:
        """Queries beyond the tree's N nodes repeat the last node."""
        paths, node_count = tree.paths, len(tree.flat_indices)
        sequence_ids, depths = np.empty((2, node_count), dtype=np.int64)  # each node's indices in `paths`
        sequence_ids[paths[paths >= 0]], depths[paths[paths >= 0]] = np.nonzero(paths >= 0)

        self.block_size = 64 if paths.shape[1] <= 128 else 128
        self.masks: list[Tensor] = []
        block_keys = []
        for start in range(0, query_count, self.block_size):
            nodes = np.arange(start, min(start + self.block_size, query_count)).clip(max=node_count - 1)
            keys = np.concatenate([paths[sequence_ids[start], : depths[start]], np.unique(nodes)])
            is_visible = (paths[sequence_ids[nodes]][:, depths[keys]] == keys) & (keys <= nodes[:, None])
            padding = 0, -len(keys) % KEY_COUNT_MULTIPLE
            block_keys.append(np.pad(keys, padding))
            self.masks.append(torch.from_numpy(np.pad(is_visible, ((0, 0), padding))))
        self.key_indices = torch.from_numpy(np.concatenate(block_keys))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        """Each tensor is (1, heads, N, head size)."""
        queries = query.split(self.block_size, dim=2)
        blocks = zip(queries, self._gather_blocks(key), self._gather_blocks(value), self.masks, strict=True)
        outputs = [compute_attention(*block, dropout_p).transpose(1, 2) for block in blocks]
        return torch.cat(outputs, dim=1).transpose(1, 2)

    def _gather_blocks(self, states: Tensor) -> list[Tensor]:
        gathered = states.squeeze(0).transpose(0, 1).index_select(0, self.key_indices)
        return [block.transpose(0, 1)[None] for block in gathered.split([mask.shape[1] for mask in self.masks])]


@dataclass(frozen=True)
class _Segment:
    shape: tuple[int, int]  # distinct prefixes, time steps
    unique_sequences: Tensor  # one sequence for each distinct prefix
    active_sequences: Tensor  # the sequences that reach this segment
    inverse_indices: Tensor  # each active sequence's index in `unique_sequences`


class TreeRecurrence:
    """Splits the time axis into a few segments, and runs each as a dense batch of its distinct prefixes.

    The fused layers need dense batches, so a segment ends when the number of prefixes halves or doubles. With
    `needs_final_state` it also ends wherever a sequence does, so that padding never enters a final state.
    """

    def __init__(self, tree: PrefixTree, needs_final_state: bool, device: torch.device) -> None:
        paths, rows = tree.paths, tree.batch_indices
        lengths = (paths >= 0).sum(axis=1)
        widths = (np.diff(np.sort(paths, axis=0), axis=0, prepend=-1) > 0).sum(axis=0)
        boundaries = {0, paths.shape[1], *(np.flatnonzero(np.diff(np.log2(widths).astype(int))) + 1)}
        if needs_final_state:
            boundaries.update(lengths)

        self.segments, blocks = [], []
        for start, end in pairwise(sorted(boundaries)):
            active = np.flatnonzero(lengths > start)
            last_nodes = paths[active, np.minimum(lengths[active], end) - 1]
            _, first_indices, inverse_indices = np.unique(last_nodes, return_index=True, return_inverse=True)
            blocks.append(paths[active[first_indices], start:end])
            arrays = active[first_indices], active, inverse_indices
            self.segments.append(_Segment(blocks[-1].shape, *(torch.from_numpy(array).to(device) for array in arrays)))
        nodes = np.concatenate([block.ravel() for block in blocks])
        unique_nodes, first_indices = np.unique(nodes, return_index=True)
        self.input_indices = torch.from_numpy(nodes.clip(min=0)).to(device)
        self.output_indices = torch.from_numpy(first_indices[unique_nodes >= 0]).to(device)

        # In a packed row, the first sequence starts from the row's state, and the last one gives its final state.
        self.batch_indices = torch.from_numpy(rows).to(device)
        self.is_first_in_row = torch.from_numpy(np.diff(rows, prepend=-1) != 0).to(device)
        self.last_sequences = torch.from_numpy(np.flatnonzero(np.diff(rows, append=-1))).to(device)

    def __call__(self, layer: LayerFunction, inputs: Tensor, row_state: Tensor) -> tuple[Tensor, Tensor]:
        """As `layer(inputs, row_state)`, with inputs (1, N, D) and outputs (1, N, H)."""
        state = row_state[:, self.batch_indices] * self.is_first_in_row[:, None]
        block_sizes = [segment.shape[0] * segment.shape[1] for segment in self.segments]
        blocks, outputs = inputs.squeeze(0).index_select(0, self.input_indices).split(block_sizes), []
        for segment, block in zip(self.segments, blocks, strict=True):
            output, next_state = layer(block.unflatten(0, segment.shape), state[:, segment.unique_sequences])
            next_state = next_state[:, segment.inverse_indices].to(state.dtype)
            state = state.index_copy(1, segment.active_sequences, next_state)
            outputs.append(output.flatten(0, 1))
        row_state = row_state.index_copy(1, self.batch_indices[self.last_sequences], state[:, self.last_sequences])
        return torch.cat(outputs).index_select(0, self.output_indices)[None], row_state
