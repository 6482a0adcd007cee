"""A trained classifier as the source of a student's labels, and of the similar words that augmentation uses."""

import hashlib
import math
from collections.abc import Iterable
from itertools import batched
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.inference.decoding import InferenceConfig
from hf_gpt1_lstm.loading.model_source import ModelSource
from hf_gpt1_lstm.tasks.base import compute_json_digest
from hf_gpt1_lstm.tasks.classification import Classification
from hf_gpt1_lstm.tasks.registry import load_task_model
from hf_gpt1_lstm.training.distributed import is_main_process
from hf_gpt1_lstm.training.progress import log_on_main_process
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import has_fast_bf16, select_device
from hf_gpt1_lstm.utils.files import write_atomically

NEIGHBOR_COUNT = 10
NEIGHBOR_BATCH_SIZE = 1024
# Unit vectors are rounded to multiples of its inverse. Their dot products are then exact in fp32, so a resumed run
# finds the same neighbors with any matrix kernel.
EMBEDDING_SCALE = 1024
MIN_CHUNK_ROWS, MAX_CHUNK_COUNT = 2048, 20  # each chunk's logits are one cache file, and one line of the log


class Teacher:
    def __init__(self, task: Classification, source: ModelSource, settings: TrainingConfig) -> None:
        self.task, self.settings = task, settings
        _, self.model, self.tokenizer = load_task_model(source.name, device="cpu")
        digest = hashlib.sha256(self.model.config.to_json_string().encode())
        for tensor in self.model.state_dict().values():
            digest.update(tensor.contiguous().numpy())
        self.digest = digest.hexdigest()

    @torch.no_grad()
    def find_neighbors(self, words: Iterable[str]) -> dict[str, list[str]]:
        """For each of `words` that is one token, the other one-token words with the most similar embeddings."""
        if self.model.config.is_recurrent:  # it has learned no words beyond those of its training data
            return {}
        backend = self.tokenizer.backend_tokenizer
        texts = [text.strip() for text in backend.decode_batch([[index] for index in range(len(self.tokenizer))])]
        encodings = self.tokenizer(texts, add_special_tokens=False).input_ids
        ids = {text: index for index, text in enumerate(texts) if text.isalpha() and encodings[index] == [index]}
        vocabulary, positions = list(ids), {word: position for position, word in enumerate(ids)}
        embeddings = self.model.get_input_embeddings().get_parameter("weight")[list(ids.values())].double()
        embeddings = F.normalize(embeddings - embeddings.mean(dim=0)).mul_(EMBEDDING_SCALE).round_().float()
        neighbors: dict[str, list[str]] = {}
        for batch in batched((word for word in words if word in ids), NEIGHBOR_BATCH_SIZE, strict=False):
            similarities = embeddings[[positions[word] for word in batch]] @ embeddings.T
            nearest = similarities.topk(min(NEIGHBOR_COUNT + 1, len(ids))).indices[:, 1:]  # the first is the word
            neighbors |= {word: [vocabulary[i] for i in row] for word, row in zip(batch, nearest.tolist(), strict=True)}
        return neighbors

    def compute_logits(self, rows: Rows, cache_directory: Path) -> Tensor:
        """(rows, labels). A resumed run reads them from `cache_directory`, also if this call was interrupted."""
        device = select_device(self.settings.device)
        is_bf16 = self.settings.precision in ("auto", "bf16") and has_fast_bf16(device)
        self.model.to(device, torch.bfloat16 if is_bf16 else torch.float32)
        chunk_size, chunks = max(MIN_CHUNK_ROWS, math.ceil(len(rows) / MAX_CHUNK_COUNT)), []
        for indices in batched(range(len(rows)), chunk_size, strict=False):
            chunk = rows.select(indices)
            path = cache_directory / f"{compute_json_digest([self.digest, chunk.values])}.safetensors"
            if path.exists():
                chunks.append(load_file(path)["logits"].clone())
                continue
            logits = self.task.run_model(self.model, self.tokenizer, chunk, InferenceConfig(), iter)
            chunks.append(torch.stack(logits))
            if is_main_process():
                cache_directory.mkdir(parents=True, exist_ok=True)
                with write_atomically(path, sync=True) as temporary_path:
                    save_file({"logits": chunks[-1]}, temporary_path)
            log_on_main_process(f"The teacher has labeled {indices[-1] + 1:,} of {len(rows):,} rows.")
        return torch.cat(chunks)
