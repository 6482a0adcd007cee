"""Run by test_remote_code.py: loads models as remote code, saves them, and loads them again."""

import json
import sys

import torch
import transformers
from PIL import Image


def compute_outputs(name, auto_class, **options):
    torch.manual_seed(0)  # for a head that starts at random
    model = getattr(transformers, auto_class).from_pretrained(name, **options)
    processor = transformers.AutoProcessor.from_pretrained(name, **options)
    if model.main_input_name == "pixel_values":
        inputs = processor(images=Image.new("RGB", (40, 32), "red"), text="")
    else:
        inputs = dict(processor(["the soup was dull"], return_tensors="pt"))
        if auto_class.endswith("MultipleChoice"):
            inputs = {key: torch.stack([value, value.flip(1)], dim=1) for key, value in inputs.items()}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id]])
    with torch.no_grad():
        values = model(**inputs)[0].flatten().tolist()
    if model.can_generate():
        values += model.generate(**inputs, max_new_tokens=4, num_beams=2)[0].tolist()
    return model, processor, values


if __name__ == "__main__":
    assert "hf_gpt1_lstm" not in sys.modules
    sys.modules["hf_gpt1_lstm"] = None  # so that importing it fails
    cases, temporary_directory = json.loads(sys.argv[1]), sys.argv[2]
    results = []
    for index, (name, auto_class) in enumerate(cases):
        model, processor, first = compute_outputs(name, auto_class, trust_remote_code=True)
        assert type(model).__module__.startswith("transformers_modules.")
        if auto_class == "AutoModelForCausalLM":
            generator = transformers.pipeline("text-generation", name, trust_remote_code=True)
            assert generator("the soup", max_new_tokens=2)[0]["generated_text"].startswith("the soup")
        model.save_pretrained(resaved := f"{temporary_directory}/again{index}")
        processor.save_pretrained(resaved)
        results.append([first, compute_outputs(resaved, auto_class, trust_remote_code=True)[2]])
    print(json.dumps(results))
