"""Pin a long document as a named prefix, then ask a batch of questions that all reuse it.

Usage: python examples/long_document.py [MODEL]
"""

import sys
from importlib.resources import files

from prefixattn.model import Engine

engine = Engine.from_pretrained(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")

handbook = files("prefixattn.cli").joinpath("handbook.txt").read_text(encoding="utf-8")
document = [{"role": "system", "content": f"Answer questions on this handbook.\n\n{handbook}"}]
warming = engine.create_prefix("handbook", document, ttl=3600)
print(f"Pinned {warming.prompt_tokens} tokens for an hour")

questions = [
    "Who founded the field station?",
    "What is the supply boat called?",
    "When was the station founded?",
]
prompts = [[*document, {"role": "user", "content": question}] for question in questions]
for question, result in zip(questions, engine.generate(prompts, max_new_tokens=24)):
    print(f"{question} {result.usage.cached_tokens} of {result.usage.prompt_tokens} tokens cached; {result.text!r}")

engine.delete_prefix("handbook")
