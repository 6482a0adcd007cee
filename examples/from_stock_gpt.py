"""Move from the upstream OpenAIGPT classes: the checkpoints are the same, and so are the logits.

python examples/from_stock_gpt.py openai-community/openai-gpt runs/moved
"""

import sys

import torch
from transformers import OpenAIGPTLMHeadModel, pipeline

from hf_gpt1_lstm import GPT1ForCausalLM, load_tokenizer, score


def main(name: str, out: str) -> str:
    upstream = OpenAIGPTLMHeadModel.from_pretrained(name)
    model = GPT1ForCausalLM.from_pretrained(name)  # by its name: the Auto classes give the upstream class here
    tokenizer = load_tokenizer(name)  # the upstream ids, with the preprocessing that GPT-1 was trained on

    inputs = tokenizer("She didn't know.", return_tensors="pt")
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).logits, upstream(**inputs).logits, atol=1e-3, rtol=1e-4)

    model.save_pretrained(out)  # from here on, the Auto classes give ours
    tokenizer.save_pretrained(out)
    print(score(out, None, ["She didn't know."])[0])
    generator = pipeline("text-generation", out)  # with a key-value cache, which the upstream class lacks
    return generator("She didn't", max_new_tokens=8, do_sample=False)[0]["generated_text"]


if __name__ == "__main__":
    print(main(sys.argv[1], sys.argv[2]))
