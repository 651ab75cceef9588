"""An agent's conversation only grows, so each turn computes only what was appended.

Usage: python examples/agent_loop.py [MODEL]
"""

import sys

from prefixattn.cache import PRICES
from prefixattn.model import Engine

engine = Engine.from_pretrained(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")

messages = [{"role": "system", "content": "You maintain a Python project. Read each tool's output and say what to do."}]
tool_outputs = [
    "pytest: 1 failed, 41 passed. test_mean_of_nothing raised ZeroDivisionError in stats.py, line 12.",
    "stats.py, lines 11 and 12: def mean(values): return sum(values) / len(values)",
    "git log stats.py: the last commit removed the check for an empty list.",
    "pytest: 42 passed.",
]
for turn, output in enumerate(tool_outputs, 1):
    messages.append({"role": "user", "content": output})
    (result,) = engine.generate([messages], max_new_tokens=24)
    messages.append({"role": "assistant", "content": result.text})
    print(f"Turn {turn}: {result.usage.cached_tokens} of {result.usage.prompt_tokens} tokens cached; {result.text!r}")

total = engine.stats().usage
cost = PRICES["deep_discount"].input_cost(total)
print(
    f"Hit rate {total.hit_rate:.0%}. With hits at a tenth of the price, {total.prompt_tokens} tokens cost {cost:.0f}."
)
